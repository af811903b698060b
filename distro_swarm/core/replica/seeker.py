"""When to fetch a checkpoint of one's own chain."""

from ...ledger.ledger import Ledger
from ...ledger.tree import window
from .checkpoints import Checkpoints


class Seeker:
    """An archive fetches each one. A replica replays, unless it has no weights or stays far behind."""

    def __init__(self, ledger: Ledger, keeper: Checkpoints, *, is_archive: bool, now: float) -> None:
        self._ledger, self._keeper, self._is_archive = ledger, keeper, is_archive
        self._close_at = now  # when the replica was last near the head

    def tick(self, position: int | None, *, has_sources: bool, now: float) -> None:
        head, rules, keeper = self._ledger.head, self._ledger.rules, self._keeper
        if position is None or head.round - position <= window(rules):
            self._close_at = now
        if not has_sources or keeper.is_jumping(now):
            return
        if position is not None:
            if now - self._close_at > rules.patience_seconds:
                keeper.seek(position, now)
            elif head.round - position <= rules.checkpoint_every:
                keeper.abandon()
        elif not keeper.is_fetching(now):
            held = max((checkpoint.round for checkpoint in keeper.usable()), default=-1)
            if held < 0 or (self._is_archive and head.round - held > rules.checkpoint_every):
                keeper.seek(held, now)
