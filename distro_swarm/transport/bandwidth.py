"""Counts a node's traffic, and holds it to the user's caps."""

import asyncio
import time

from ..net.link_scheduler import LinkScheduler

Meter = LinkScheduler

SLICE_BYTES = 16_384
# What TCP, IP, TLS and stream framing add on the wire: for each write, and for each byte.
OVERHEAD_BYTES = 100
OVERHEAD_SHARE = 0.04
BURST_SECONDS = 0.1


class Cap:
    """One direction's allowance, shared by all links in the order in which they ask."""

    def __init__(self, bytes_per_second: float | None) -> None:
        self.rate = bytes_per_second
        self._free_at = 0.0

    async def spend(self, size: int) -> None:
        if self.rate:
            now = time.monotonic()
            cost = (size * (1 + OVERHEAD_SHARE) + OVERHEAD_BYTES) / self.rate
            self._free_at = max(self._free_at, now - BURST_SECONDS) + cost
            if self._free_at > now:
                await asyncio.sleep(self._free_at - now)
