"""Runs a node for a command, until it finishes or is told to stop."""

import argparse
import asyncio
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import uvloop

from ..node.launch import Network
from ..node.node import Node
from ..protocol.address import parse_addresses, parse_endpoint
from ..store.home import Home, explaining_disk_errors


def network_from(args: argparse.Namespace, addresses: list[str]) -> Network:
    return Network(
        seeds=tuple(parse_addresses(addresses)) if addresses else (),
        listen=parse_endpoint(args.listen, "--listen") if args.listen else None,
        announce=tuple(parse_endpoint(text, "--announce", lowest_port=1) for text in args.announce),
        port_map=not args.no_port_map,
        wait_seconds=args.wait,
    )


@contextmanager
def opened(folder: Path) -> Iterator[Home]:
    home = Home(folder)
    try:
        with explaining_disk_errors(home.folder):
            yield home
    finally:
        home.close()


def serve(node: Node) -> None:
    """The first signal stops the node cleanly. A second ends the process at once, which is safe too."""

    async def main() -> None:
        loop = asyncio.get_running_loop()
        stops = (signal.SIGINT, signal.SIGTERM)

        def on_signal() -> None:
            for number in stops:
                loop.remove_signal_handler(number)
                signal.signal(number, signal.SIG_DFL)
            node.stop()

        for number in stops:
            loop.add_signal_handler(number, on_signal)
        await node.run()

    uvloop.run(main())
