"""Neighbours, chain sync and statuses, as state machines with no asyncio, sockets or clock."""
