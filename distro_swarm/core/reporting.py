"""What a node tells its user: rounds in order, changes to the run, and what it is waiting for."""

import math
from collections.abc import Collection

from ..ledger.chain import Block, mean_loss
from ..ledger.standing import last_round
from ..net.context import Context
from ..net.fetch.blobs import Downloads
from ..protocol.identity import peer_id
from ..protocol.reports import Excluded, Notice, Progress, Reorg, RoundDone
from ..protocol.standing import REASONS, Standing

MOST_LISTED = 16
REMEMBERED_ROUNDS = 10


class Reporter:
    def __init__(self, context: Context, downloads: Downloads, reported_round: int) -> None:
        self._ledger, self._rules, self._report = context.ledger, context.manifest.rules, context.report
        self._neighbours, self._downloads, self.reported_round = context.neighbours, downloads, reported_round
        self._bars: dict[str, Progress] = {}
        self._said: set[str] = set()

    def went_to(self, round_: int) -> None:
        """Says so if rounds that were reported are undone."""
        if round_ < self.reported_round:
            self.reported_round = round_
            self._report(Reorg(round_))

    def applied(self, block: Block, state: bytes | None) -> None:
        self.reported_round = block.round
        self._report(
            RoundDone(
                round=block.round,
                seal=block.id.hex(),
                state=state.hex() if state else None,
                loss=mean_loss(block, self._rules),
                contributors=sorted({peer_id(update.author) for update in block.updates}),
                tokens=block.totals.tokens,
                updates=block.totals.updates,
                rounds=last_round(block.standing, self._rules),
            )
        )

    def standing_changed(self, before: Standing) -> None:
        round_, after = self._ledger.head.round, self._ledger.head.standing
        last, last_before = last_round(after, self._rules), last_round(before, self._rules)
        if last > last_before:
            self._report(Notice("run_extended", f"The host extended the run to {last:,} rounds."))
        elif last < last_before:
            self._report(Notice("run_ended", f"The run now ends at round {last:,}."))
        if after.paused and not before.paused:
            self._report(
                Notice("run_paused", f"The host paused the run at round {round_:,}. This node waits.")
            )
        elif before.paused and not after.paused and round_ < last:
            self._report(Notice("run_resumed", "The host resumed the run."))
        for bar in after.bars[-MOST_LISTED:]:
            is_identity = bar.key in after.holders or not self._rules.invite_only
            if is_identity and bar.key not in before.bar_on:
                self._report(Excluded(peer_id(bar.key), bar.round, bar.reason, REASONS[bar.reason]))

    def waiting(
        self, weights: bytes | None, assets: Collection[bytes], position: int | None, now: float
    ) -> None:
        """So that a quiet spell never looks like a hang."""
        head, rules = self._ledger.head, self._rules
        self._download("Downloading the weights", [weights] if weights else [])
        self._download("Downloading the model's files", assets)
        is_behind = position is not None and head.round - position > rules.staleness
        self._bar("Catching up", (position, head.round) if position is not None and is_behind else None)
        self._while(
            any(self._downloads.is_stalled(blob, now) for blob in filter(None, (weights, *assets))),
            "download_stalled",
            "No node within reach has the weights or files that this one needs. It keeps looking."
            if self._neighbours.by_key
            else "This node needs weights or files, and has no link to any other node. It keeps trying.",
        )
        self._while(
            head.round == 0 and rules.min_peers > 1,
            "waiting_for_peers",
            f"The run starts once {rules.min_peers} peers have joined.",
        )

    def found_damage(self) -> None:
        self._while(
            True,
            "damaged_chunks",
            "Some weights or data on this disk were damaged. This node fetches what it needs again. If no "
            "node has them, `distro-bootstrap host RUN.toml` rebuilds the data and the first weights.",
        )

    def _download(self, label: str, blobs: Collection[bytes]) -> None:
        if blobs or label in self._bars:
            downloads = [self._downloads.by_blob[blob] for blob in blobs if blob in self._downloads.by_blob]
            total = sum(download.size or 0 for download in downloads)
            self._bar(label, (sum(download.done for download in downloads), total) if total else None)

    def _bar(self, label: str, state: tuple[int, int] | None) -> None:
        if state is None:
            if (last := self._bars.pop(label, None)) and last.done != last.total:
                self._report(Progress(label, last.total or 0, last.total))
        elif (bar := Progress(label, *state)) != self._bars.get(label):
            self._bars[label] = bar
            self._report(bar)

    def _while(self, holds: bool, kind: str, message: str) -> None:
        if not holds:
            self._said.discard(kind)
        elif kind not in self._said:
            self._said.add(kind)
            self._report(Notice(kind, message))


class Idleness:
    """How much of its recent time a trainer has spent idle while updates were travelling."""

    def __init__(self, round_seconds: float) -> None:
        self._memory_seconds = REMEMBERED_ROUNDS * round_seconds
        self._waited = self._watched = self._at = 0.0
        self._was_waiting: bool | None = None

    def note(self, is_waiting: bool | None, now: float) -> None:
        """None while it is not taking part in rounds."""
        if self._was_waiting is not None:
            kept = math.exp((self._at - now) / self._memory_seconds)
            self._waited = kept * self._waited + (1 - kept) * self._was_waiting
            self._watched = kept * self._watched + 1 - kept
        self._was_waiting, self._at = is_waiting, now

    @property
    def share(self) -> float | None:
        return min(1.0, self._waited / self._watched) if self._watched > 0.2 else None
