"""Moved to `transport.first_contact`."""

from ..transport.first_contact import enquire as enquire
from ..transport.interface import Stream


async def ignore_stream(_: Stream) -> None:
    pass
