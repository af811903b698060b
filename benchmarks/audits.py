"""Two bad peers among eight: are they excluded, is nobody else, and what do they cost?

Real nodes, models and audits run in the simulator, so that time is virtual and slow peers are easy to make.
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

from distro_swarm.core import jobs
from distro_swarm.core.config import Config
from distro_swarm.node.worker.executor import Executor
from distro_swarm.node.worker.reviewer import Reviewer
from distro_swarm.optim import Compressor, Contribution, apply_round
from distro_swarm.protocol.work import SAMPLE_BYTES
from distro_swarm.sim.machine import Hardware, Machine
from distro_swarm.sim.model import MemoryBlobs
from distro_swarm.sim.world import World
from distro_swarm.train.learner import Learner
from distro_swarm.train.prepare import build_manifest
from distro_swarm.train.runfile import load_run_file
from distro_swarm.train.stdlib_text import stdlib_files

RUN = """
[run]
rounds = {rounds}
[model]
preset = "tiny"
[data]
{data}
[swarm]
invite_only = true
faults = 2
grace_seconds = 1
patience_seconds = 10
{swarm}
"""


class Honest(Machine):
    """It starts with all the data, since the simulator has no thread to wait in."""

    latest = None

    def start(self):
        world = self.world
        if self.config.trains:
            for chunk in world.store.all_chunks():
                self.blobs.put_chunk(world.store.chunk(chunk))
            self.learner = Learner(
                world.manifest, self.blobs, torch.device("cpu"), private_data=self.own_data()
            )
            self.executor = Executor(self.learner, self.blobs)
            self.reviewer, self.blamed = Reviewer(self.learner, self.identity.key), set()
        super().start()

    def own_data(self):
        return self.world.private.pop() if self.world.private else None

    def train(self, job, tokens):
        learner, cap = self.learner, self.world.manifest.rules.token_cap
        learner.micro_batches.size = max(1, tokens // learner.objective.sample_tokens)
        return learner.compute(job.sample_seed, job.slot, look_ahead=True, should_stop=lambda: tokens < cap)

    def compute(self, job, tokens):
        started = time.process_time()
        update = self.train(job, tokens)
        if self.is_honest:
            self.world.latest = self.latest = update
            self.world.by_basis[update.payload[0]] = update.payload
        trained = self.reviewer.after_batch(job, update, time.process_time() - started)
        self.blamed |= {
            *(one.accused for one in trained.findings),
            *trained.verdicts.short,
            *trained.verdicts.refused,
        }
        return trained


class Bad(Honest):
    is_honest = False

    def compute(self, job, tokens):
        trained, learner = jobs.Trained(*self.train(job, tokens)), self.learner
        invented = self.random.randbytes(tokens // learner.objective.sample_tokens * SAMPLE_BYTES)
        receipt = learner.receipt + invented[len(learner.receipt) :] if learner.rules.receipt_tokens else b""
        payload = self.corrupt(trained.payload)
        return replace(trained, payload=payload, tokens=tokens, samples=learner.samples, receipt=receipt)

    def corrupt(self, payload):
        return payload


class RandomUpdates(Bad):
    def corrupt(self, payload):
        noise = {name: torch.randn_like(weight) for name, weight in self.learner.weights.items()}
        return Compressor(self.learner.layout, "cpu").compress(noise, len(payload), payload[0])


class FlippedSigns(Bad):
    def corrupt(self, payload):
        layout = self.learner.layout
        return layout.code_of(len(payload)).encode(payload[0], layout.entries_of(payload) ^ 1)


class CopiedUpdates(Bad):
    """It has each honest update the moment that it is made, so arrival times cannot give it away.

    One of the two copies whoever finished last. The other shadows one peer, which is harder to tell.
    """

    def corrupt(self, payload):
        machines = list(self.world.machines.values())
        source = machines[1] if self is machines[-1] else self.world
        return source.latest.payload if source.latest else payload


class MatchingCopies(Bad):
    """It copies the latest honest update that happens to have its own basis, and else sends its own."""

    def corrupt(self, payload):
        return self.world.by_basis.get(payload[0], payload)


class RecodedCopies(CopiedUpdates):
    """It takes each copy for a gradient, and compresses that in its own basis."""

    def corrupt(self, payload):
        layout = self.learner.layout
        step = {name: torch.zeros_like(weight) for name, weight in self.learner.weights.items()}
        apply_round(layout, step, [Contribution(super().corrupt(payload), 1, 0)], 1.0)
        gradient = {name: -one for name, one in step.items()}
        return Compressor(layout, "cpu").compress(gradient, len(payload), payload[0])


class InflatedTokens(Bad):
    def train(self, job, tokens):
        return super().train(job, self.learner.objective.sample_tokens)


class CorruptReplica(Bad):
    """Its memory damages the weights at every step, so that no repair lasts."""

    def start(self):
        super().start()
        apply = self.learner.apply

        def apply_and_damage(*arguments):
            apply(*arguments)
            for weight in self.learner.weights.values():
                weight.add_(torch.randn_like(weight), alpha=0.002)

        self.learner.apply = apply_and_damage


ATTACKS = {
    "none": None,
    "random": RandomUpdates,
    "flipped": FlippedSigns,
    "copied": CopiedUpdates,
    "matching": MatchingCopies,
    "recoded": RecodedCopies,
    "inflated": InflatedTokens,
    "corrupt": CorruptReplica,
}


def private_corpora(folder, count):
    """Runs of neighbouring files, so that the peers' data really differs."""
    files, paths = [path for path in stdlib_files() if path.stat().st_size], []
    for number in range(count):
        part = files[number * len(files) // count :][:12]
        paths.append(path := folder / f"private{number}.txt")
        path.write_bytes(b"".join(one.read_bytes() for one in part))
    return paths


def play(attack, seed, rounds, *, peers=6, slow=False, private=False, round_payloads=0):
    torch.manual_seed(seed)
    with tempfile.TemporaryDirectory() as name:
        folder, store = Path(name), MemoryBlobs()
        swarm = f"round_payloads = {round_payloads}" if round_payloads else ""
        (folder / "run.toml").write_text(
            RUN.format(rounds=rounds, data="private = true" * private, swarm=swarm)
        )
        manifest = build_manifest(load_run_file(folder / "run.toml"), store)
        world = World(seed, manifest.rules)
        world.manifest = world.founder.sign(
            msgspec.structs.replace(manifest, nonce=random.Random(seed).randbytes(32))
        )
        world.store, world.latest, world.private = store, None, private_corpora(folder, 6) if private else []
        world.by_basis = {}
        host = Machine(world, "host", Config(trains=False), Hardware())
        host.blobs = store
        world.machines[host.identity.key] = host
        host.start()
        speeds = [1, 1, 1, 1, 4, 16] if slow else [1] * peers
        honest = [world.add(Hardware(batch_seconds=seconds), kind=Honest) for seconds in speeds]
        bad = [world.add(kind=ATTACKS[attack]) for _ in range(2 if ATTACKS[attack] else 0)]
        world.run(lambda: all(peer.has_finished or peer.left_because for peer in honest), 10 * rounds + 60)
        bars = host.core.view().head.standing.bar_on
        judge = next(peer for peer in honest if peer.has_finished)
        measured = judge.learner.evaluate(1024)
    spent, trained = (
        sum(getattr(peer.reviewer.auditor, one) for peer in honest)
        for one in ("spent_seconds", "trained_seconds")
    )
    spent += sum(peer.reviewer.examiner.spent_seconds for peer in honest)
    return {
        "attack": attack,
        "seed": seed,
        "slow": slow,
        "private": private,
        "loss": measured and round(measured.loss, 4),
        "bad_excluded": [(bar.round, bar.reason) for peer in bad if (bar := bars.get(peer.identity.key))],
        "honest_excluded": sum(peer.identity.key in bars for peer in honest),
        "findings_against_honest": sum(
            key in peer.blamed for peer in honest for key in (one.identity.key for one in honest)
        ),
        "audit_time_share": round(spent / trained, 4),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attacks", nargs="*", choices=ATTACKS, default=list(ATTACKS))
    parser.add_argument(
        "--honest-seeds", type=int, nargs="*", default=range(1, 11), help="runs with no bad peer"
    )
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the attacks")
    parser.add_argument("--peers", type=int, default=6, help="honest ones, in the attacks")
    parser.add_argument("--round-payloads", type=int, default=0, help="in the attacks")
    args = parser.parse_args()
    torch.set_num_threads(1)
    time.perf_counter = time.process_time  # so that audits are charged only for their own work
    for attack in args.attacks:
        found = play(attack, args.seed, args.rounds, peers=args.peers, round_payloads=args.round_payloads)
        print(json.dumps(found), flush=True)
    for seed in args.honest_seeds:
        print(
            json.dumps(play("none", seed, args.rounds, slow=seed % 3 != 1, private=seed % 3 == 0)), flush=True
        )


if __name__ == "__main__":
    main()
