"""A long run in which, every few seconds, a peer is killed, paused or started."""

import argparse
import random
import signal
import statistics
import tempfile
import time
from collections import Counter, defaultdict

from tests import faults
from tests.harness import Swarm, landed_updates, small_run

CALM_ROUNDS = 60
MOST_PEERS = 5


def usage(node):
    family = node.family()
    return sum(one.memory_info().rss for one in family) / 1e6, sum(one.num_fds() for one in family)


def soak(swarm, rounds, dice):
    host = swarm.host(small_run(rounds, patience_seconds=5, checkpoint_every=50))
    steady = swarm.peer("steady", host.address, prepare=faults.paced)
    steady.wait_for_round(1)
    living, dead, paused, done, samples = [], [], {}, Counter(), []
    while host.round < rounds - CALM_ROUNDS:
        fault = dice.choice(["kill", "pause", "join"]) if len(living) > 1 else "join"
        if fault == "join" and len(living) < MOST_PEERS - 1:
            name = dead.pop() if dead and dice.random() < 0.6 else f"peer{len(swarm.processes)}"
            living.append(swarm.peer(name, dice.choice([host, steady]).address, prepare=faults.paced))
        elif fault == "pause":
            (victim := dice.choice(living)).signal(signal.SIGSTOP)
            paused[victim] = time.monotonic() + dice.choice([1, 3, 12])
        else:
            fault, victim = "kill", living.pop(dice.randrange(len(living)))
            victim.kill()
            dead.append(victim.home.name)
        done[fault] += 1
        samples.append((*usage(host), *usage(steady)))
        time.sleep(dice.uniform(1.5, 4))
        for peer in [peer for peer, until in paused.items() if until < time.monotonic()]:
            del paused[peer]
            peer.signal(signal.SIGCONT)
    for peer in paused:
        peer.signal(signal.SIGCONT)
    finals = {peer.finish() for peer in (steady, *living)}

    states = defaultdict(set)
    for peer in swarm.processes[1:]:
        assert "Traceback" not in peer.stderr, peer.story()
        for event in peer.events("round"):
            states[event["seal"]].add(event["state"])
    published = {event["update"] for peer in swarm.processes for event in peer.events("published")}
    print(f"{rounds:,} rounds with {dict(done)}")
    print(f"final states: {len(finals)}")
    print(f"seals with two states: {sum(len(one) > 1 for one in states.values())}")
    landed = published & landed_updates(host.home)
    print(f"landed: {len(landed) / len(published):.1%} of {len(published):,} updates")
    quarter = len(samples) // 4
    for column, name in enumerate(("bootstrap MB", "bootstrap descriptors", "peer MB", "peer descriptors")):
        early, late = (
            statistics.median(row[column] for row in part or samples)
            for part in (samples[quarter : 2 * quarter], samples[-quarter:])
        )
        print(f"{name}: {early:.0f} in the second quarter, {late:.0f} in the last ({late / early:.3f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", help="a folder for the homes and logs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Swarm(args.keep or folder) as swarm:
        soak(swarm, args.rounds, random.Random(args.seed))


if __name__ == "__main__":
    main()
