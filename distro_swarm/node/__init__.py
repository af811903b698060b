"""The asyncio shell, which gives a core its sockets, its clock and its model."""
