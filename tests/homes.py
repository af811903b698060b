"""Runs the commands in this process, on a node that has no network, to see what they make of a home."""

import asyncio
import ctypes
import io
import json
import os
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest.mock import patch

import pytest

from distro_bootstrap.main import main as bootstrap_main
from distro_peer.main import main as peer_main
from distro_swarm.node import launch, node
from distro_swarm.transport.interface import Unreachable
from tests.harness import TIMEOUT, small_run

QUICK = {"round_seconds": 0.05, "grace_seconds": 0.01, "patience_seconds": 0.1, "checkpoint_every": 4}
PEER_COMMANDS = ("join", "export", "verify", "generate", "evaluate", "eval", "runs")


def quick_run(rounds, **swarm):
    """Its last round has a checkpoint, and so has every fourth."""
    return small_run(rounds, **QUICK | swarm)


class NoNetwork:
    async def _nothing(self, *_, **__):
        return []

    start = addresses = is_connected = hang_up = discover = close = _nothing

    async def connect(self, _):
        raise Unreachable("there is no network")

    async def failure(self):
        await asyncio.Future()


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str

    def events(self, kind):
        return [event for event in map(json.loads, self.stdout.splitlines()) if event["event"] == kind]

    @property
    def notices(self):
        return {notice["kind"]: notice["message"] for notice in self.events("notice")}

    @property
    def refusal(self):
        assert self.status == 1 and self.stderr.startswith("Error: "), self
        return self.stderr

    def succeeded(self):
        assert self.status == 0, self
        return self


def command(*words):
    words = [str(word) for word in words]
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
        status = (peer_main if words[0] in PEER_COMMANDS else bootstrap_main)(words)
    return Result(status, stdout.getvalue(), stderr.getvalue())


def _serve(words, home, until):
    run = node.Node.run

    async def run_until(self, *arguments):
        async def watch():
            while not (self._connections and until(self)):
                await asyncio.sleep(0.002)
            self.stop()

        watching = asyncio.create_task(watch())
        try:
            return await asyncio.wait_for(run(self, *arguments), TIMEOUT)
        finally:
            watching.cancel()

    with (
        patch.object(launch, "open_transport", lambda *_, **__: NoNetwork()),
        patch.object(node.Node, "run", run_until),
        patch.multiple(node, FAREWELL_SECONDS=0.01, ORDER_SECONDS=0.005),
        patch.object(os, "sync", lambda: None),  # it would wait for every other program's writes
    ):
        flags = [*(["--home", home] if home else []), "--json", "--no-port-map", "--dashboard", "off"]
        return command(*words, *flags, *([] if "--listen" in words else ["--listen", "127.0.0.1:0"]))


def host(home, *words, until=lambda _: True):
    return _serve(["host", *words], home, until)


def join(home, *words, rounds=None, seconds=0):
    """Trains alone until its weights are at that round, or else to the end. It stays for `seconds`."""
    since = []

    def until(running):
        at = running.view().position
        if rounds is not None and at and at.checkpoint and at.block.round >= rounds:
            since.append(time.monotonic())
        return since and time.monotonic() >= since[0] + seconds

    return _serve(["join", "--device", "cpu", "--threads", 1, *words], home, until)


def exported(home, folder):
    [event] = command("export", folder, "--home", home, "--json").succeeded().events("exported")
    return event["round"], event["state"]


@contextmanager
def obeying_permissions():
    """Root ignores file modes, so this thread, and those it starts, do without that right for a while."""
    if sys.platform == "win32" or (os.geteuid() == 0 and sys.platform != "linux"):
        pytest.skip("file modes do not bind this user")
    if os.geteuid():
        yield
        return
    libc, header, sets = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    effective = sets[0]
    sets[0] &= ~0b110  # CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH
    assert libc.capset(header, sets) == 0
    try:
        yield
    finally:
        sets[0] = effective
        libc.capset(header, sets)
