"""The real case on one machine: a hub and 32 real nodes on shaped links, for 300 rounds with churn.

Payloads, weights and disk limits are all divided by one scale, and link speeds by another. The model is a
stand-in that sleeps for half a second, and there is no overlap, so that the exchange can be timed.
Needs root.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from itertools import pairwise
from random import Random
from statistics import fmean, median, quantiles

import msgspec

from distro_swarm.node.resources.planning import Links, Workload, plan
from distro_swarm.protocol.manifest import Rules
from distro_swarm.train.runfile.rules import updates_between_checkpoints
from tests import netns
from tests.harness import Swarm, until

from .links import DOWN, NODE, TIMEOUT, UP, UPDATE_BYTES, wire_bytes

WEIGHT_BYTES, MAX_DISK = 4_820_000_000, 37_000_000_000  # a little over the least that a peer accepts
DELAY_SECONDS = 0.02  # each way
COMPUTE_SECONDS = 0.5
ROUNDS_BETWEEN_KILLS = 12
JOINS_AT = (1 / 15, 1 / 4)  # of the run: a newcomer replaces a peer
WARM_ROUNDS = 3  # links are shaped after round 1, since handshakes do not scale down with them
SAMPLE_SECONDS = 4.0


class Rehearsal:
    def __init__(self, swarm, net, args):
        self.swarm, self.net, self.args = swarm, net, args
        self.payload, self.weights = UPDATE_BYTES // args.scale, WEIGHT_BYTES // args.scale
        self.up, self.down = UP / args.link_scale, DOWN / args.link_scale
        self.floor = max((args.peers - 1) * self.payload / self.down, self.payload / self.up)
        between = updates_between_checkpoints(WEIGHT_BYTES // 4, UPDATE_BYTES)
        self.rules = {"rounds": 10**6, "round_seconds": 60.0, "token_cap": 1, "min_peers": args.peers}
        self.rules |= {"grace_seconds": 13.0, "patience_seconds": 150.0, "overlap": False}
        self.rules |= {"checkpoint_updates": between}
        self.max_disk = max(MAX_DISK // args.scale, self.plan().disk["peer_least"])
        self.places, self.peers, self.joiners = {}, {}, {}
        self.disk, self.memory = defaultdict(int), defaultdict(list)

    def plan(self):
        work = Workload(
            self.weights // 4,
            857,
            self.payload,
            Rules(**self.rules | {"rounds": self.args.rounds}),
            1 / COMPUTE_SECONDS,
        )
        return plan(work, self.args.peers, Links(self.up, self.down, None))

    def start(self, name, *flags):
        where = self.places[name] = self.places.get(name) or self.net.public_host()
        (home := self.swarm.folder / name).mkdir(exist_ok=True)
        arguments = (home, self.net.addresses[where], "--delay", DELAY_SECONDS, *flags)
        return self.swarm.start(NODE, *arguments, name=name, namespace=where, home=home)

    def start_peer(self, name):
        flags = ("--join", self.hub.address, "--compute", COMPUTE_SECONDS, "--max-disk", self.max_disk)
        self.peers[name] = self.start(name, *flags)

    def shape(self, name):
        self.net.shape(self.places[name], self.up, self.down)

    def play(self):
        sizes = ("--payload", self.payload, "--weights", self.weights)
        self.hub = self.start("hub", "--rules", json.dumps(self.rules), *sizes, "--hub")
        for number in range(self.args.peers):
            self.start_peer(f"peer{number}")
        until(lambda: self.check_alive(self.peers) or self.hub.round, "round 1", TIMEOUT)
        for name in self.peers:
            self.shape(name)
        self.steady = steady = self.peers["peer0"]
        steady.wait_for("round", round=WARM_ROUNDS, timeout=TIMEOUT)
        self.wire_at_first = wire_bytes(steady)
        self.churn()

    def churn(self):
        random, kill_at, returns = Random(1), WARM_ROUNDS + 1, {}
        joins = [int(share * self.args.rounds) for share in JOINS_AT]
        while (round_ := self.hub.round) < self.args.rounds:
            victims = [name for name in list(self.peers)[1:] if name not in returns | self.joiners]
            if victims and round_ >= min([kill_at, *joins]):
                self.peers[name := random.choice(victims)].kill()
                if round_ >= kill_at:
                    kill_at, returns[name] = (
                        round_ + ROUNDS_BETWEEN_KILLS,
                        time.time() + random.uniform(5, 30),
                    )
                else:
                    del self.peers[name]
                    self.start_peer(name := f"joiner{joins.pop(0)}")
                    self.shape(name)
                    self.joiners[name] = time.time()
            for name in [name for name, at in returns.items() if at <= time.time()]:
                del returns[name]
                self.start_peer(name)
            self.check_alive(self.peers.keys() - returns.keys())
            self.sample(round_)
            time.sleep(SAMPLE_SECONDS)

    def check_alive(self, names):
        for node in (self.hub, *map(self.peers.get, names)):
            assert node.status is None, node.story()

    def sample(self, round_):
        for name in ("hub", "peer0", *self.joiners):
            used = subprocess.run(["du", "-sB1", self.swarm.folder / name], capture_output=True, text=True)
            self.disk[name] = max(self.disk[name], int(used.stdout.split()[0]))
        for name, node in (("hub", self.hub), ("peer", self.steady)):
            if len(self.memory[name]) < round_:
                self.memory[name].append(sum(one.memory_full_info().uss for one in node.family()))

    def figures(self):
        chain = [done for _, done in sorted(self.hub.chain().items())][WARM_ROUNDS:]
        exchanges = [after["at"] - before["at"] - COMPUTE_SECONDS for before, after in pairwise(chain)]
        states, stalls = defaultdict(set), []
        for node in self.swarm.processes:
            for done in node.events("round"):
                states[done["seal"]].add(done["state"])
                stalls += [done["stalls"]] * (done["round"] > WARM_ROUNDS)
        assert all(len(found - {None}) <= 1 for found in states.values()), "two replicas differ"
        published = {one["update"] for node in self.swarm.processes for one in node.events("published")}
        late, stalled = zip(*stalls, strict=True)
        planned, momentum = self.plan(), 2 * self.weights  # the stand-in saves none
        first, last = (self.steady.events("round")[at] for at in (WARM_ROUNDS, -1))
        rounds, wire = (
            last["round"] - WARM_ROUNDS,
            zip(self.wire_at_first, wire_bytes(self.steady), strict=True),
        )
        received, sent = ((end - start) / rounds for start, end in wire)
        measured = {
            "exchange_seconds": median(exchanges),
            "round_seconds": fmean(exchanges) + COMPUTE_SECONDS,
            "received": received,
            "sent": sent,
        }
        return {
            "rounds": chain[-1]["round"],
            "floor_seconds": self.floor,
            "exchange_over_floor": {
                "median": median(exchanges) / self.floor,
                "mean": fmean(exchanges) / self.floor,
            },
            "updates": {"published": len(published), "in_the_chain": chain[-1]["updates"]},
            "sent_over_update": (last["sent"] - first["sent"])
            / (last["round"] - first["round"])
            / self.payload,
            "loop_late_seconds": {
                "median": median(late),
                "p99": quantiles(late, n=100, method="inclusive")[-1],
                "most": max(late),
            },
            "loop_stall_seconds": {
                "median": median(stalled),
                "p99": quantiles(stalled, n=100, method="inclusive")[-1],
                "most": max(stalled),
            },
            "disk_over_limit": {
                name: (used + momentum) / self.max_disk for name, used in self.disk.items() if name != "hub"
            },
            "megabytes_by_quarter": {
                name: [max(sizes[len(sizes) * n // 4 :][: len(sizes) // 4 + 1]) // 10**6 for n in range(4)]
                for name, sizes in self.memory.items()
            },
            "seconds_to_join": {
                name: next((one["at"] - began for one in self.peers[name].events("landed")), None)
                for name, began in self.joiners.items()
            },
            "measured": measured,
            "plan_over_measured": {key: getattr(planned.hub, key) / value for key, value in measured.items()}
            | {
                "peer_disk": min(planned.disk["peer"], self.max_disk) / (self.disk["peer0"] + momentum),
                "hub_disk": planned.disk["bootstrap"] / self.disk["hub"],
            },
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--scale", type=int, default=40)
    parser.add_argument("--link-scale", type=int, default=30)
    args = parser.parse_args()
    if reason := netns.why_unavailable():
        sys.exit(reason)
    with (
        tempfile.TemporaryDirectory() as folder,
        netns.Internet(is_large=True) as net,
        Swarm(folder) as swarm,
    ):
        rehearsal = Rehearsal(swarm, net, args)
        with suppress(KeyboardInterrupt):  # the figures are then of the rounds so far
            rehearsal.play()
        print(msgspec.json.format(msgspec.json.encode(rehearsal.figures())).decode())


if __name__ == "__main__":
    main()
