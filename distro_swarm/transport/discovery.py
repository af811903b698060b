"""Keeps a running node reachable: its addresses current, its DHT entry fresh and its daemon alive."""

import asyncio
import random
import time
from collections.abc import Callable
from contextlib import suppress

from ..core import events
from ..core.view import View
from ..net.overlay import DEGREE
from ..protocol.address import Address
from ..protocol.limits import MAX_CONTACTS_PER_MESSAGE
from ..protocol.reports import Notice, Report
from .interface import Acceptor, Transport
from .listen import Placement

ADDRESS_SECONDS = 15.0
DISCOVERY_SECONDS = 120.0
RELIST_SECONDS = 300.0  # for a well-linked node; a listing lasts three times as long


class Discovery:
    def __init__(
        self,
        view: Callable[[], View],
        placement: Placement,
        transport: Transport,
        dispatch: Callable[[events.Event], None],
        report: Callable[[Report], None],
    ) -> None:
        self._view, self._placement, self._transport = view, placement, transport
        self._dispatch, self._report = dispatch, report
        self.addresses: list[Address] = []

    async def refresh(self) -> bool:
        """Returns whether `addresses` has changed."""
        view = self._view()
        bootstraps = [
            key for key, one in view.neighbours.items() if one.contact and one.contact.role == "bootstrap"
        ]
        own = [Address(endpoint, view.contact.author) for endpoint in self._placement.endpoints()]
        found = self._placement.ranked([*own, *await self._transport.addresses(bootstraps)])
        if is_new := bool(found) and set(found) != set(self.addresses):
            self.addresses = found
        return is_new

    async def follow_addresses(self) -> None:
        """A relay or a mapped port comes soon after the start; a laptop changes networks at any time."""
        seconds = 1.0
        while True:
            await asyncio.sleep(seconds := min(seconds * 1.3, ADDRESS_SECONDS))
            best = self.addresses[0]
            if await self.refresh():
                if self.addresses[0] != best:
                    self._report(Notice("address", f"Others can now join through {self.addresses[0]}"))
                self._dispatch(events.Reachable(tuple(self.addresses)))

    async def discover(self) -> None:
        seconds, listed, listed_at = 0.0, None, 0.0
        while True:
            await asyncio.sleep(seconds)
            seconds = min(3 * seconds + 5, DISCOVERY_SECONDS)
            view = self._view()
            peers = list(view.neighbours)
            contact, lacks_links = view.contact, len(peers) < DEGREE
            if contact == listed and not lacks_links and time.monotonic() - listed_at < RELIST_SECONDS:
                continue
            random.shuffle(peers)
            with suppress(TimeoutError):
                async with asyncio.timeout(DISCOVERY_SECONDS):
                    found = await self._transport.discover(contact, peers, search=lacks_links)
                listed, listed_at = None if lacks_links else contact, time.monotonic()
                some = random.sample(found, min(len(found), MAX_CONTACTS_PER_MESSAGE))
                self._dispatch(events.Discovered(tuple(some)))

    async def revive_transport(self, accept: Acceptor) -> None:
        while True:
            await self._transport.failure()
            # A service manager signals the daemon too, so this node may be about to stop.
            await asyncio.sleep(0.5)
            self._report(Notice("daemon_restarted", "The network daemon died. Starting a new one."))
            await self._transport.close()
            await self._transport.start(accept)
