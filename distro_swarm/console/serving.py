"""Runs a node for a command, until it finishes or is told to stop."""

import argparse
import asyncio
import signal
from collections.abc import Callable
from contextlib import suppress

from ..node.launch import Network
from ..node.node import Node
from ..protocol.address import parse_addresses, parse_endpoint
from ..protocol.admission import Token
from ..protocol.reports import Notice, Report
from ..transport import loop as event_loop
from ..transport.choice import chosen_transport
from .shifts import Shifts

SHIFT_CHECK_SECONDS = 0.5

Builder = Callable[[bool], Node]  # told whether a pause came first


def network_from(args: argparse.Namespace, addresses: list[str]) -> Network:
    return Network(
        seeds=tuple(parse_addresses(addresses)) if addresses else (),
        listen=parse_endpoint(args.listen, "--listen") if args.listen else None,
        announce=tuple(parse_endpoint(text, "--announce", lowest_port=1) for text in args.announce),
        port_map=not args.no_port_map,
        wait_seconds=args.wait,
        max_upload=args.max_upload,
        max_download=args.max_download,
        token=Token.from_text(args.invite) if args.invite else None,
        transport=chosen_transport(args.transport),
        hub={"on": True, "off": False}.get(args.hub),
        uses_hugging_face=args.use_hugging_face,
    )


async def _until(shifts: Shifts, *, pausing: bool) -> str | None:
    while bool(reason := await shifts.reason_to_pause()) != pausing:
        await asyncio.sleep(SHIFT_CHECK_SECONDS)
    return reason


async def _run_until_paused(node: Node, reported_round: int, shifts: Shifts | None) -> int | None:
    """Returns the last round that was reported, or None if the node is done."""
    running = asyncio.create_task(node.run(reported_round))
    pausing = asyncio.ensure_future(_until(shifts, pausing=True) if shifts else asyncio.Future())
    try:
        await asyncio.wait([running, pausing], return_when=asyncio.FIRST_COMPLETED)
        is_done = running.done() and not node.has_moved
    finally:
        node.stop("paused" if pausing.done() else "left")
        pausing.cancel()
        await asyncio.wait([running])  # also when cancelled, so that the momentum is saved
        reported_round = running.result()
    return None if is_done else reported_round


async def _work(build: Builder, report: Callable[[Report], None], shifts: Shifts | None) -> None:
    """A pause is leaving the swarm, which frees the GPU and the link, and resuming is joining it again."""
    reported_round: int | None = -1
    was_paused = False
    while reported_round is not None:
        if shifts and (reason := await shifts.reason_to_pause()):
            report(Notice("paused", f"Paused: {reason}."))
            await _until(shifts, pausing=False)
            report(Notice("resumed", "Resuming."))
            was_paused = True
        reported_round = await _run_until_paused(build(was_paused), reported_round, shifts)
        was_paused = True


def serve(build: Builder, report: Callable[[Report], None], shifts: Shifts | None = None) -> bool:
    """The first signal stops the node cleanly. A second ends the process at once, which is safe too.

    Returns whether the node ended by itself.
    """
    has_ended = False

    async def main() -> None:
        nonlocal has_ended
        loop, stops = asyncio.get_running_loop(), (signal.SIGINT, signal.SIGTERM)
        working = asyncio.create_task(_work(build, report, shifts))

        def on_signal(*_: object) -> None:
            for number in stops:
                with suppress(NotImplementedError):
                    loop.remove_signal_handler(number)
                signal.signal(number, signal.SIG_DFL)
            loop.call_soon_threadsafe(working.cancel)

        for number in stops:
            try:
                loop.add_signal_handler(number, on_signal)
            except NotImplementedError:  # Windows
                signal.signal(number, on_signal)
        with suppress(asyncio.CancelledError):
            await working
            has_ended = True

    event_loop.run(main())
    if has_ended:  # the loop's handlers must not swallow a signal while a peer waits for a successor
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return has_ended
