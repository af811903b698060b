"""One stream as a sequence of length-prefixed messages, and the greeting that starts it."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from ..net.link_scheduler import SLICE_BYTES, LinkSchedule, LinkScheduler
from ..net.neighbours import Item
from ..protocol.codec import pack
from ..protocol.errors import FormatError
from ..protocol.limits import MAX_FRAME_BYTES, MAX_HELLO_BYTES, PIECE_BYTES
from ..protocol.messages import Hello, Message, decode_hello, decode_message
from .interface import Stream

GREETING_SECONDS = 10.0
CLOSED = (OSError, EOFError, RuntimeError)  # uvloop raises RuntimeError on writing to a closed stream


def frame(message: Message | Hello) -> bytes:
    body = pack(message)
    return len(body).to_bytes(4) + body


class Link:
    """Writes and reads as its schedule says."""

    def __init__(self, stream: Stream, scheduler: LinkScheduler) -> None:
        self.peer, self.schedule = stream.peer, LinkSchedule(scheduler)
        self._reader, self._writer, self._has_mail = stream.reader, stream.writer, asyncio.Event()

    def send(self, item: Item) -> None:
        self.schedule.push(item)
        self._has_mail.set()
        if self.schedule.has_overflowed:
            self.close()

    async def keep_sending(self) -> None:
        while True:
            batch = bytearray()
            while len(batch) < PIECE_BYTES and (message := self.schedule.pop(time.monotonic())):
                batch += frame(message)
            if not batch:
                self._has_mail.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(self.schedule.retry_seconds):
                        await self._has_mail.wait()
                continue
            try:
                await self.write(bytes(batch))
            except CLOSED:
                return self.close()
            await asyncio.sleep(0)  # a fast reader must not keep the loop to itself

    async def write(self, frames: bytes) -> None:
        while frames:
            size, wait = self.schedule.book_write(len(frames), time.monotonic())
            if wait:
                await asyncio.sleep(wait)
            self._writer.write(frames[:size])
            frames = frames[size:]
            await self._writer.drain()

    async def _read(self, on_progress: Callable[[], None] | None = None, limit: int | None = None) -> bytes:
        size = int.from_bytes(await self._reader.readexactly(4))
        if size > (limit := limit or self.schedule.frame_limit):
            raise FormatError(f"a message of {size:,} bytes is over the limit of {limit:,}")
        parts, told_at = [], time.monotonic()
        for start in range(0, size, SLICE_BYTES):
            parts.append(await self._reader.readexactly(min(SLICE_BYTES, size - start)))
            if wait := self.schedule.book_read(len(parts[-1]) + (0 if start else 4), time.monotonic()):
                await asyncio.sleep(wait)
            if on_progress and time.monotonic() - told_at > 1:
                told_at = time.monotonic()
                on_progress()
        return b"".join(parts)

    async def receive(self, on_progress: Callable[[], None] | None = None) -> Message:
        """`on_progress` is called while a long message comes in slowly."""
        message = decode_message(await self._read(on_progress))
        if wait := self.schedule.book_message(message, time.monotonic()):
            await asyncio.sleep(wait)
        return message

    async def greet(self, hello: Hello) -> Hello:
        if hello.run is None:
            self.schedule.frame_limit = MAX_FRAME_BYTES  # it asks for the manifest
        async with asyncio.timeout(GREETING_SECONDS):
            await self.write(frame(hello))
            return decode_hello(await self._read(limit=MAX_HELLO_BYTES))

    async def linger(self, seconds: float) -> None:
        """Lets the other side close first: a relay drops what is unread when the writer closes."""
        with suppress(*CLOSED):
            async with asyncio.timeout(seconds):
                for _ in range(16):
                    if not await self._reader.read(MAX_HELLO_BYTES):
                        return

    def close(self) -> None:
        self._writer.transport.abort()
