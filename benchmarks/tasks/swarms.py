"""Trains a run to its end with real peer processes."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.harness import Process, Swarm

TIMEOUT_SECONDS = 3_600


@dataclass(frozen=True)
class Outcome:
    peers: list[Process]
    summary: dict[str, Any]

    @property
    def home(self) -> Path:
        return Path(self.peers[0].home)


def toml(**sections: dict[str, Any]) -> str:
    return "".join(
        f"[{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
        for name, table in sections.items()
    )


def train(
    swarm: Swarm, name: str, run_file: str, peer_flags: Sequence[Sequence[Any]], **options: Any
) -> Outcome:
    """One peer for each list of flags. `options` go to the harness."""
    host = swarm.host(run_file, name=name)
    host.wait_for("listening", timeout=TIMEOUT_SECONDS)
    started = time.monotonic()
    peers = [
        swarm.peer(f"{name}-{number}", host.address, *flags, **options)
        for number, flags in enumerate(peer_flags)
    ]
    states = {peer.finish(TIMEOUT_SECONDS) for peer in peers}
    seconds = time.monotonic() - started
    host.kill()
    joined, last = peers[0].wait_for("joined"), peers[0].events("round")[-1]
    summary = {
        "parameters": joined["parameters"],
        "payload_bytes": joined["payload_bytes"],
        "compression": int(2 * joined["parameters"] / joined["payload_bytes"]),
        "rounds": last["round"],
        "updates": last["updates"],
        "tokens": last["tokens"],
        "held_out": {event["round"]: round(event["loss"], 4) for event in peers[0].events("held_out")},
        "replicas_match": len(states) == 1,
        "seconds": round(seconds),
    }
    return Outcome(peers, summary)
