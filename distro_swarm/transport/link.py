"""One stream as a sequence of length-prefixed messages, and the greeting that starts it."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from ..net.link_scheduler import SLICE_BYTES, LinkSchedule, LinkScheduler
from ..protocol.admission import Pass
from ..protocol.codec import pack
from ..protocol.errors import FormatError
from ..protocol.limits import MAX_FRAME_BYTES, MAX_HELLO_BYTES, WIRE_VERSION
from ..protocol.messages import Hello, Message, decode_hello, decode_message
from .interface import Stream

GREETING_SECONDS = 10.0
CLOSED = (OSError, EOFError, RuntimeError)  # uvloop raises RuntimeError on writing to a closed stream


def frame(message: Message | Hello) -> bytes:
    body = pack(message)
    return len(body).to_bytes(4) + body


class Link:
    def __init__(self, stream: Stream, scheduler: LinkScheduler) -> None:
        self.peer, self.schedule = stream.peer, LinkSchedule(scheduler)
        self._reader, self._writer = stream.reader, stream.writer

    async def write(self, frames: bytes) -> None:
        while frames:
            size, wait = self.schedule.book_write(len(frames), time.monotonic())
            if wait:
                await asyncio.sleep(wait)
            self._writer.write(frames[:size])
            frames = frames[size:]
            await self._writer.drain()

    async def _read(self, limit: Callable[[], int], on_progress: Callable[[], None] | None = None) -> bytes:
        size = int.from_bytes(await self._reader.readexactly(4))
        if size > MAX_HELLO_BYTES and size > limit():
            raise FormatError(f"a message of {size:,} bytes is over the limit of {limit():,}")
        parts, told_at = [], time.monotonic()
        for start in range(0, size, SLICE_BYTES):
            parts.append(await self._reader.readexactly(min(SLICE_BYTES, size - start)))
            if wait := self.schedule.book_read(len(parts[-1]) + (0 if start else 4), time.monotonic()):
                await asyncio.sleep(wait)
            if on_progress and time.monotonic() - told_at > 1:
                told_at = time.monotonic()
                on_progress()
        return b"".join(parts)

    async def receive(
        self,
        limit: Callable[[], int] = lambda: MAX_FRAME_BYTES,
        on_progress: Callable[[], None] | None = None,
    ) -> Message:
        """`limit` is asked once the size is known; `on_progress` is told while a long message trickles."""
        return decode_message(await self._read(limit, on_progress))

    async def greet(self, hello: Hello | bytes, admission: Pass | None = None) -> Hello:
        if not isinstance(hello, Hello):
            hello = Hello(WIRE_VERSION, hello, admission)
        async with asyncio.timeout(GREETING_SECONDS):
            await self.write(frame(hello))
            return decode_hello(await self._read(lambda: MAX_HELLO_BYTES))

    async def linger(self, seconds: float) -> None:
        """Lets the other side close first: a relay drops what is unread when the writer closes."""
        with suppress(*CLOSED):
            async with asyncio.timeout(seconds):
                for _ in range(16):
                    if not await self._reader.read(MAX_HELLO_BYTES):
                        return

    def close(self) -> None:
        self._writer.transport.abort()
