"""Stage peers under churn, with the real routing and rebalancing, against the best fixed assignment.

python -m distro_swarm.sim.pipelines --seeds 20
"""

import argparse
import math
from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise, product
from random import Random
from statistics import fmean

from ..core.staging import window_for
from ..net.pipeline.balance import Balancer, Holder, first_stage, speeds_of
from ..net.pipeline.router import Pass, Passed, Router
from ..protocol.messages import Activations
from .clock import Clock

STAGES, PEERS = 3, 9
SPEEDS = (0.1, 0.1, 0.2, 0.4)  # micro-batches a second
DELAY_SECONDS, STATUS_SECONDS, PATIENCE_SECONDS, DOWNLOAD_SECONDS = 0.3, 15.0, 300.0, 130.0
ONLINE_SECONDS, OFFLINE_SECONDS = 7_200.0, 2_400.0  # on average
FORWARD_SHARE = 0.25  # of a micro-batch's work


@dataclass
class _Peer:
    key: bytes
    speed: float
    stage: int = 0
    ready_at: float = math.inf
    router: Router | None = None  # None while it is offline
    balancer: Balancer | None = None
    queue: deque[Pass] = field(default_factory=deque)
    is_busy: bool = False


class Pipelines:
    def __init__(self, seed: int, seconds: float = 14_400, *, rebalances: bool = True) -> None:
        self._random, self._clock = Random(seed), Clock()
        self._seconds, self._rebalances = seconds, rebalances
        keys = [self._random.randbytes(8) for _ in range(PEERS)]
        self._peers = {key: _Peer(key, self._random.choice(SPEEDS)) for key in keys}
        self._changes: list[tuple[float, bytes, bool]] = []  # when, who, and whether it comes
        for key in keys:
            at, is_on = self._random.uniform(0, STATUS_SECONDS * PEERS), True
            while at < seconds:
                self._changes.append((at, key, is_on))
                at, is_on = (
                    at + self._random.expovariate(1 / (ONLINE_SECONDS if is_on else OFFLINE_SECONDS)),
                    not is_on,
                )
        self._changes.sort()
        self._heard: dict[bytes, Holder] = {}  # as of the last statuses
        self.done = self.moves = 0

    def play(self) -> float:
        """Micro-batches done, as a share of what the best fixed assignment could do with no overhead."""
        for at, key, is_on in self._changes:
            self._clock.at(at, self._come if is_on else self._leave, self._peers[key])
        self._clock.at(0, self._share_statuses)
        self._clock.run_until(self._seconds)
        return self.done / self._best_fixed()

    def _best_fixed(self) -> float:
        """It is chosen with hindsight. Its peers download their stage when they come, as all must."""
        online: dict[bytes, float] = {}
        spans: list[tuple[float, list[float]]] = []
        events = [(at + DOWNLOAD_SECONDS * is_on, key, is_on) for at, key, is_on in self._changes]
        for (at, key, is_on), (until, _, _) in pairwise([*sorted(events), (self._seconds, b"", False)]):
            online[key] = online.get(key, 0) + (1 if is_on else -1)
            speeds = [peer.speed * (online.get(one, 0) > 0) for one, peer in self._peers.items()]
            spans.append((max(0, min(until, self._seconds) - at), speeds))

        def done_by(stages: tuple[int, ...]) -> float:
            members = [[at for at in range(PEERS) if stages[at] == stage] for stage in range(STAGES)]
            return sum(
                seconds * min(sum(speeds[at] for at in own) for own in members) for seconds, speeds in spans
            )

        return max(done_by((0, *rest)) for rest in product(range(STAGES), repeat=PEERS - 1))

    def _come(self, peer: _Peer, stage: int = 0) -> None:
        def send(to: bytes, message: Activations) -> None:
            self._clock.after(DELAY_SECONDS, self._deliver, peer.key, self._peers[to], message)

        peer.stage = stage or peer.stage or first_stage(self._heard, STAGES, peer.key)
        peer.ready_at, peer.balancer = self._clock.now + DOWNLOAD_SECONDS, Balancer(peer.key, STAGES)
        peer.router = Router(peer.stage, STAGES, 1, self._random, send, lambda work: self._queue(peer, work))

    def _leave(self, peer: _Peer) -> None:
        peer.router, peer.is_busy, peer.queue = None, False, deque()
        for other in self._peers.values():
            if other.router:
                other.router.link_down(peer.key, self._clock.now)
                other.router.advance(self._clock.now)

    def _deliver(self, sender: bytes, peer: _Peer, message: Activations) -> None:
        if peer.router:
            peer.router.receive(sender, message, self._clock.now)
            peer.router.advance(self._clock.now)

    def _queue(self, peer: _Peer, work: Pass) -> None:
        if not work.is_dropped:
            (peer.queue.appendleft if work.gradient else peer.queue.append)(work)
            self._work(peer)

    def _work(self, peer: _Peer) -> None:
        if peer.queue and not peer.is_busy:
            work, peer.is_busy = peer.queue.popleft(), True
            share = 1 if peer.stage == STAGES else 1 - FORWARD_SHARE if work.gradient else FORWARD_SHARE
            passed = Passed(work.id, b"x", 1, b"x", share / peer.speed, share > FORWARD_SHARE)
            self._clock.after(passed.seconds, self._finish, peer, peer.router, passed)

    def _finish(self, peer: _Peer, router: Router, passed: Passed) -> None:
        if peer.router is router:
            self.done += passed.tokens * (peer.stage == 1)
            peer.is_busy = False
            router.on_passed(passed, self._clock.now)
            router.advance(self._clock.now)
            self._work(peer)

    def _share_statuses(self) -> None:
        now = self._clock.now
        self._heard = heard = {
            key: Holder(peer.stage, peer.router.speed, self._rebalances, now >= peer.ready_at)
            for key, peer in self._peers.items()
            if peer.router
        }
        speeds = speeds_of(heard)
        for key, holder in heard.items():
            peer = self._peers[key]
            assert peer.router and peer.balancer
            following = {
                at: speeds[at] for at, one in heard.items() if one.stage == peer.stage + 1 and one.is_ready
            }
            peer.router.follow(following, window_for(heard, key), PATIENCE_SECONDS, is_ready=holder.is_ready)
            peer.router.advance(now)
            if stage := peer.balancer.advance(heard, 2 * STATUS_SECONDS, now):
                self.moves += 1
                self._leave(peer)
                self._come(peer, stage)
        self._clock.after(STATUS_SECONDS, self._share_statuses)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m distro_swarm.sim.pipelines", description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    seeds = range(parser.parse_args().seeds)
    for label, rebalances in (("With rebalancing", True), ("Without", False)):
        shares = [Pipelines(seed, rebalances=rebalances).play() for seed in seeds]
        print(f"{label}: {fmean(shares):.1%} of the best fixed one on average, {min(shares):.1%} at worst")


if __name__ == "__main__":
    main()
