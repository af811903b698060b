"""One stream as a sequence of length-prefixed messages, and the greeting that starts it."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from ..protocol.codec import pack
from ..protocol.errors import FormatError
from ..protocol.limits import MAX_FRAME_BYTES, MAX_HELLO_BYTES, WIRE_VERSION
from ..protocol.messages import Hello, Message, decode_hello, decode_message
from .transport import Stream

GREETING_SECONDS = 10.0
CLOSED = (OSError, EOFError, RuntimeError)  # uvloop raises RuntimeError on writing to a closed stream


@dataclass
class Meter:
    sent: int = 0
    received: int = 0


def frame(message: Message | Hello) -> bytes:
    body = pack(message)
    return len(body).to_bytes(4) + body


class Link:
    def __init__(self, stream: Stream, meter: Meter) -> None:
        self.peer = stream.peer
        self._reader, self._writer, self._meter = stream.reader, stream.writer, meter

    async def write(self, frames: bytes) -> None:
        self._meter.sent += len(frames)
        self._writer.write(frames)
        await self._writer.drain()

    async def _read(self, limit: int) -> bytes:
        size = int.from_bytes(await self._reader.readexactly(4))
        if size > limit:
            raise FormatError(f"a message of {size:,} bytes is over the limit of {limit:,}")
        body = await self._reader.readexactly(size)
        self._meter.received += 4 + size
        return body

    async def receive(self) -> Message:
        return decode_message(await self._read(MAX_FRAME_BYTES))

    async def greet(self, run: bytes | None) -> Hello:
        async with asyncio.timeout(GREETING_SECONDS):
            await self.write(frame(Hello(WIRE_VERSION, run)))
            return decode_hello(await self._read(MAX_HELLO_BYTES))

    async def linger(self, seconds: float) -> None:
        """Lets the other side close first: a relay drops what is unread when the writer closes."""
        with suppress(*CLOSED):
            async with asyncio.timeout(seconds):
                for _ in range(16):
                    if not await self._reader.read(MAX_HELLO_BYTES):
                        return

    def close(self) -> None:
        self._writer.transport.abort()
