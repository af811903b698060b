"""A whole node as `handle(event, now) -> actions`, with no asyncio, sockets, clock or torch."""
