"""Prepares each stream's next part on the host, while the swarm trains on the one before."""

import asyncio
import time
from pathlib import Path

from ..core.view import View
from ..ledger.changes import sources_in
from ..ledger.deal import Dealer
from ..ledger.standing import after_orders
from ..protocol.data import DataSource
from ..protocol.errors import UserError
from ..protocol.reports import Notice
from ..store.home import open_home
from ..store.issuer import Issuer
from .helpers import in_a_process
from .node import Node

POLL_SECONDS = 1.0
RETRY_SECONDS = 300.0


def running_low(view: View) -> list[DataSource]:
    """The streams whose newest part the log has begun to deal."""
    planned = after_orders(view.head.standing, view.pending_orders, view.head.round + 1, view.manifest.rules)
    dealer = Dealer(view.deal, sources := sources_in(planned, view.manifest))
    return [
        one for at, one in enumerate(sources) if one.bookmark and dealer.undealt(at) < one.parts[-1].samples
    ]


def feed(folder: str, name: str, after: int) -> None:
    """Signs an order for the part after that one, unless there is one already."""
    from ..train.data.sources import no_progress
    from ..train.parts import with_next_part
    from ..train.plans import load_plan
    from ..train.tasks.catalog import encoder_of

    with open_home(Path(folder), writing=False) as home:
        issuer = Issuer(home)
        source = next(one for one in sources_in(issuer.planned(), issuer.manifest) if one.name == name)
        if source.parts[-1].number == after and (encoder := encoder_of(issuer.manifest, home.blobs)):
            source = with_next_part(
                source, load_plan(home.plans_path, name), encoder, home.blobs, no_progress
            )
            with issuer.lock:
                issuer.order_data(source)


async def keep_feeding(node: Node) -> None:
    retry_at: dict[str, float] = {}
    while True:
        await asyncio.sleep(POLL_SECONDS)
        for source in running_low(node.view()):
            if time.monotonic() < retry_at.get(source.name, 0):
                continue
            try:
                await in_a_process(feed, str(node.home.folder), source.name, source.parts[-1].number)
            except UserError as error:
                retry_at[source.name] = time.monotonic() + RETRY_SECONDS
                message = (
                    f"Could not prepare more of the data {source.name}. {error} Until then, samples repeat."
                )
                node.tell(Notice("data_stalled", message))
