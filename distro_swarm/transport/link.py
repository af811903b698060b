"""One stream as a sequence of length-prefixed messages, and the greeting that starts it."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from ..protocol.admission import Pass
from ..protocol.codec import pack
from ..protocol.errors import FormatError
from ..protocol.limits import MAX_FRAME_BYTES, MAX_HELLO_BYTES, WIRE_VERSION
from ..protocol.messages import Hello, Message, decode_hello, decode_message
from .bandwidth import SLICE_BYTES, Meter
from .interface import Stream

GREETING_SECONDS = 10.0
PACED_BYTES = 8_192
LULL_SECONDS = 0.3
CLOSED = (OSError, EOFError, RuntimeError)  # uvloop raises RuntimeError on writing to a closed stream


def frame(message: Message | Hello) -> bytes:
    body = pack(message)
    return len(body).to_bytes(4) + body


class Link:
    def __init__(self, stream: Stream, meter: Meter) -> None:
        self.peer = stream.peer
        self._reader, self._writer, self._meter = stream.reader, stream.writer, meter
        self._bulk_read_at = -float("inf")

    @property
    def is_downloading(self) -> bool:
        return time.monotonic() - self._bulk_read_at < LULL_SECONDS

    async def write(self, frames: bytes) -> None:
        step = SLICE_BYTES if self._meter.upload.rate else max(len(frames), 1)
        for start in range(0, len(frames), step):
            part = frames[start : start + step]
            await self._meter.upload.spend(len(part))
            self._meter.sent += len(part)
            self._writer.write(part)
            await self._writer.drain()

    async def write_paced(self, frames: bytes, pace: Callable[[], float | None]) -> None:
        """`pace` gives bytes a second, or None for as fast as the link takes them."""
        sent, due = 0, time.monotonic()
        while sent < len(frames) and (rate := pace()):
            part = frames[sent : sent + PACED_BYTES]
            await self.write(part)
            sent, due = sent + len(part), due + len(part) / rate
            await asyncio.sleep(due - time.monotonic())
        await self.write(frames[sent:])

    async def _read(self, limit: Callable[[], int], on_progress: Callable[[], None] | None = None) -> bytes:
        size = int.from_bytes(await self._reader.readexactly(4))
        if size > MAX_HELLO_BYTES and size > limit():
            raise FormatError(f"a message of {size:,} bytes is over the limit of {limit():,}")
        self._meter.received += 4
        parts, told_at = [], time.monotonic()
        for start in range(0, size, SLICE_BYTES):
            parts.append(await self._reader.readexactly(min(SLICE_BYTES, size - start)))
            self._meter.received += len(parts[-1])
            if len(parts[-1]) == SLICE_BYTES:
                self._bulk_read_at = time.monotonic()
            await self._meter.download.spend(len(parts[-1]))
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
