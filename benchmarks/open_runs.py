"""Runs that admit by work, with real models on the simulator's links and clock.

crowd: 200 identities that do no work. cheats: members with a quarter of the compute, who behave until they
are admitted. honest: speeds 16 times apart, and nobody faulty.
"""

import argparse
import json
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import msgspec
import torch

from distro_swarm.core.config import Config
from distro_swarm.protocol.reports import RoundDone
from distro_swarm.sim import faulty
from distro_swarm.sim.machine import Hardware, Machine
from distro_swarm.sim.model import MemoryBlobs
from distro_swarm.sim.world import World
from distro_swarm.train.prepare import build_manifest
from distro_swarm.train.runfile import load_run_file

from . import audits

RUN = """
[run]
rounds = {rounds}
[model]
preset = "tiny"
width = 64
feed_forward = 192
[optimizer]
compression = 200
[swarm]
admission = "work"
grace_seconds = 1
patience_seconds = 10
round_seconds = 2
token_cap = {cap}
"""
SAMPLE_TOKENS, SAMPLES = 64, 16
CHEATS = {
    "random": audits.RandomUpdates,
    "reversed": audits.FlippedSigns,
    "copied": audits.CopiedUpdates,
    "inflated": audits.InflatedTokens,
    "censor": faulty.Censor,
    "accuse": faulty.Slanderer,
}


def sleeper(name, samples):
    """It trains on so many samples a round. Its receipts are true, unless it inflates its tokens."""
    bad = CHEATS[name]

    class Sleeper(audits.Honest):
        is_honest = False
        _core, _ledger = faulty.Faulty._core, faulty.Faulty._ledger
        _seal, _advertise = faulty.Faulty._seal, faulty.Faulty._advertise

        def handle(self, event):
            if name == "censor" and self.identity.key in self._ledger.head.standing.worker_by_key:
                faulty.censor(self)
            super().handle(event)

        def compute(self, job, tokens):
            trained = super().compute(job, min(tokens, samples * SAMPLE_TOKENS))
            if job.is_trial or name == "censor":
                return trained
            if name == "accuse":
                return replace(trained, findings=faulty.slander(self))
            if name == "inflated":
                receipt = trained.receipt + self.random.randbytes(SAMPLE_TOKENS * SAMPLES)
                return replace(trained, tokens=tokens, receipt=receipt[: 64 * SAMPLES])
            return replace(trained, payload=bad.corrupt(self, trained.payload), findings=())

    return Sleeper


class Idler(faulty.Idler):
    """It skips the weights too, which it would not use."""

    def start(self):
        self.blobs = self.world.store
        self.model.load_weights = lambda blob: None
        self.model.save_weights = lambda store: self.world.manifest.weights
        super().start()


def found(seed, rounds):
    torch.manual_seed(seed)
    with tempfile.TemporaryDirectory() as name:
        path, store = Path(name) / "run.toml", MemoryBlobs()
        path.write_text(RUN.format(rounds=rounds, cap=SAMPLE_TOKENS * SAMPLES))
        manifest = build_manifest(load_run_file(path), store)
    world = World(seed, manifest.rules)
    nonce = random.Random(seed).randbytes(32)
    world.manifest = world.founder.sign(msgspec.structs.replace(manifest, nonce=nonce))
    world.store, world.latest, world.by_basis, world.private = store, None, {}, []
    host = Machine(world, "host", Config(trains=False), Hardware(is_invited=True))
    host.blobs = store
    world.machines[host.identity.key] = host
    host.start()
    return world, host


def add_honest(world, seconds=1, *, is_invited=True):
    hardware = Hardware(batch_seconds=seconds, micro_batches=SAMPLES, is_invited=is_invited)
    return world.add(hardware, kind=audits.Honest)


def outcome(world, host, honest, others):
    world.run(
        lambda: all(one.has_finished or one.left_because for one in honest), 10 * world.manifest.rules.rounds
    )
    standing, judge = host.core.view().head.standing, next(one for one in honest if one.has_finished)
    admitted = {one.peer_id: one.round for _, one in host.reports if type(one).__name__ == "Admitted"}
    times = [at for at, report in judge.reports if isinstance(report, RoundDone)]
    keys = {one.identity.key for one in honest}
    checking = sum(one.reviewer.auditor.spent_seconds + one.reviewer.examiner.spent_seconds for one in honest)
    return {
        "loss": round(judge.learner.evaluate(1024).loss, 4),
        "round_seconds": round((times[-1] - times[0]) / (world.manifest.rules.rounds - 1), 3),
        "honest_admitted": [
            admitted.get(one.identity.peer_id) for one in honest if not one.hardware.is_invited
        ],
        "honest_excluded": len(keys & standing.bar_on.keys()),
        "honest_accused_or_refused": sum(len(keys & one.blamed) for one in honest),
        "others_admitted": sorted(filter(None, (admitted.get(one.identity.peer_id) for one in others))),
        "others_excluded": sorted(bar.round for bar in standing.bars if bar.key not in keys),
        "checking_share": round(checking / sum(one.reviewer.auditor.trained_seconds for one in honest), 4),
    }


def crowd(seed, args):
    for count in args.crowd:
        world, host = found(seed, args.rounds)
        honest = [add_honest(world) for _ in range(8)]
        idlers = [world.add(kind=Idler, via=[host, honest[at % 8]]) for at in range(count)]
        world.run(lambda world=world: world.round >= args.rounds // 5)
        honest.append(add_honest(world, is_invited=False))
        yield {"crowd": count} | outcome(world, host, honest, idlers)


def cheats(seed, args):
    for name, identities in [
        ("none", 0),
        *((name, count) for name in args.cheats for count in args.identities),
    ]:
        world, host = found(seed, args.rounds)
        honest = [add_honest(world) for _ in range(6)]
        bad = [world.add(kind=sleeper(name, 2 * SAMPLES // identities)) for _ in range(identities)]
        yield {"cheat": name, "identities": identities} | outcome(world, host, honest, bad)


def honest(seed, args):
    world, host = found(seed, args.rounds)
    peers = [add_honest(world, seconds, is_invited=at < 2) for at, seconds in enumerate((1, 1, 1, 4, 16))]
    yield outcome(world, host, peers, [])


def main():
    parts = {"crowd": crowd, "cheats": cheats, "honest": honest}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--rounds", type=int, default=150)
    parser.add_argument("--crowd", type=int, nargs="+", default=[0, 200])
    parser.add_argument("--cheats", nargs="+", choices=CHEATS, default=list(CHEATS))
    parser.add_argument(
        "--identities", type=int, nargs="+", default=[2, 8], help="that the cheats split into"
    )
    args = parser.parse_args()
    torch.set_num_threads(1)
    time.perf_counter = time.process_time  # so that checks are charged only for their own work
    for part in args.parts:
        for seed in args.seeds:
            for result in parts[part](seed, args):
                print(json.dumps({"part": part, "seed": seed} | result), flush=True)


if __name__ == "__main__":
    main()
