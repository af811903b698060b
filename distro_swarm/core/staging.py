"""A stage peer's part in the pipelines: whom it links to and sends to, and when it moves."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ..net.context import Context
from ..net.overlay import Overlay
from ..net.pipeline.balance import Balancer, Holder, speeds_of
from ..net.pipeline.router import Pass, Router
from ..net.statuses import Sighting, status_seconds
from ..protocol.codec import digest
from ..protocol.manifest import Manifest
from ..protocol.status import Status
from .config import Config

NEXT_STAGE_LINKS = 6
SILENT_STATUSES = 3  # then a holder counts as gone
MOVE_STATUSES = 2


@dataclass(frozen=True)
class Move:
    """This node should start again, with that stage."""

    stage: int


def holder_of(status: Status, stages: int) -> Holder | None:
    if not 0 < status.stage <= stages or status.activity in ("left", "paused", "finished"):
        return None
    return Holder(
        status.stage, status.stage_speed, status.may_move, status.activity in ("training", "waiting")
    )


def holders_among(statuses: Mapping[bytes, Sighting], manifest: Manifest, now: float) -> dict[bytes, Holder]:
    since = now - SILENT_STATUSES * status_seconds(manifest.rules)
    heard = (
        (key, holder_of(one.status, len(manifest.stages))) for key, one in statuses.items() if one.at > since
    )
    return {key: holder for key, holder in heard if holder}


def window_for(holders: Mapping[bytes, Holder], me: bytes) -> int:
    """Enough to keep a few micro-batches waiting at every peer, shared among the first stage by speed."""
    speeds = speeds_of(holders)
    first = sum(speed for key, speed in speeds.items() if holders[key].stage == 1)
    return 2 + round(3 * len(holders) * speeds[me] / first) if first and me in speeds else 2


class Staging:
    def __init__(
        self, context: Context, config: Config, overlay: Overlay, act: Callable[[Pass | Move], None]
    ) -> None:
        self._manifest, self._ledger, self._me = context.manifest, context.ledger, context.identity.key
        self._neighbours, self._overlay, self._config, self._act = context.neighbours, overlay, config, act
        stages = len(self._manifest.stages)
        self.router = Router(
            config.stage, stages, self._manifest.pass_bytes, context.random, self._neighbours.send, act
        )
        self._balancer = Balancer(self._me, stages)

    def tick(self, statuses: Mapping[bytes, Sighting], now: float, *, is_ready: bool) -> None:
        holders, stage = holders_among(statuses, self._manifest, now), self._config.stage
        speeds, ready = speeds_of(holders), {key: one.stage for key, one in holders.items() if one.is_ready}
        following = sorted(
            (key for key in ready if ready[key] == stage + 1), key=lambda key: digest(self._me + key)
        )
        self._overlay.wanted = frozenset(following[:NEXT_STAGE_LINKS])
        linked = {key: speeds[key] for key in following if key in self._neighbours.by_key}
        is_whole = all(later in ready.values() for later in range(stage + 1, len(self._manifest.stages) + 1))
        window = window_for(holders, self._me) * is_whole
        self.router.follow(linked, window, self._ledger.current.patience_seconds, is_ready=is_ready)
        wait = MOVE_STATUSES * status_seconds(self._manifest.rules)
        has_rounds_left = not self._ledger.head.is_last(self._manifest.rules)
        if (
            self._config.may_move
            and has_rounds_left
            and (target := self._balancer.advance(holders, wait, now))
        ):
            self._act(Move(target))
