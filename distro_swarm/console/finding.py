"""Asks the swarm which run an address is of, to choose a home for it, and which run comes next."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..node.launch import Network
from ..protocol.address import parse_addresses
from ..protocol.changes import Successor
from ..protocol.errors import UserError
from ..protocol.reports import Notice, Report
from ..store.home import open_home
from ..store.issuer import heard_orders
from ..transport.first_contact import About, enquire
from .homes import chosen_home, held_runs, home_of_run

SUCCESSOR_POLL_SECONDS = 60.0


def ask(network: Network) -> About:
    return asyncio.run(enquire(network.seeds, network.token, network.transport))


def home_to_join(first: Path, name: str | None, network: Network) -> Path:
    if name or not network.seeds:
        return chosen_home(first, name)
    if network.token:
        return home_of_run(first, network.token.invitation.run)
    if not (held := held_runs(first)):
        return first
    try:
        return home_of_run(first, ask(network).manifest.id)
    except UserError as error:
        if len(held) > 1:
            raise UserError(
                error.cause, f"{error.remedy} To go back to a run of yours, add --run NAME."
            ) from None
        return held[0].folder  # it remembers other nodes, and its invitation


def heard_successor(folder: Path) -> Successor | None:
    with open_home(folder, writing=False) as home:
        return next((order.successor for order in reversed(heard_orders(home.log)) if order.successor), None)


def await_successor(
    folder: Path, network: Network, report: Callable[[Report], None]
) -> tuple[bytes, Network]:
    """Returns once the next run answers. It believes the host's order, or an address that was given."""
    successor = heard_successor(folder)
    report(Notice("awaiting_successor", "This peer waits for the run's successor. Ctrl-C stops it."))
    while True:
        with suppress(UserError):
            if network.seeds and (statuses := ask(network).statuses):
                successor = statuses[0].successor or successor
        with suppress(UserError):
            if successor:
                following = replace(network, seeds=tuple(parse_addresses([successor.address])), token=None)
                is_local = bool(network.listen and network.listen.is_loopback)
                may_dial = not is_local or all(seed.endpoint.is_loopback for seed in following.seeds)
                if may_dial and ask(following).manifest.id == successor.run:
                    return successor.run, following
        time.sleep(SUCCESSOR_POLL_SECONDS)
