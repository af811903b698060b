"""What a node tells its user: rounds in order, changes to the run, and what it is waiting for."""

import math
from collections.abc import Collection, Iterable, Mapping

from ..ledger.chain import Block, mean_loss
from ..ledger.changes import sources_in
from ..ledger.deal import epochs_of
from ..ledger.membership import LAPSE_ROUNDS
from ..ledger.standing import due_orders, goes_on, last_round
from ..net.context import Context
from ..net.fetch.blobs import Downloads
from ..optim.recipe import Recipe
from ..protocol.data import Deal
from ..protocol.errors import FormatError
from ..protocol.identity import peer_id
from ..protocol.manifest import Manifest
from ..protocol.reports import Admitted, Excluded, Notice, OrderApplied, Progress, Reorg, RoundDone
from ..protocol.standing import REASONS, Standing
from .alerts import Alert, LossWatch, stall_alert

MOST_LISTED = 16
REMEMBERED_ROUNDS = 10


def rate_at(block: Block, manifest: Manifest) -> float | None:
    """None for a recipe that this node cannot read, since a bootstrap may serve such a run."""
    try:
        recipe = Recipe.from_wire(manifest.optimizer).changed(block.standing.settings)
    except FormatError:
        return None
    last = last_round(block.standing, manifest.rules)
    return recipe.rate(block.round, last, len(block.claims), block.standing.schedule)


class Reporter:
    def __init__(self, context: Context, downloads: Downloads, reported_round: int) -> None:
        self._ledger, self._rules, self._report = context.ledger, context.manifest.rules, context.report
        self._neighbours, self._downloads, self.reported_round = context.neighbours, downloads, reported_round
        self._manifest, self._losses = context.manifest, LossWatch(context.ledger.tree.chain)
        self._founding_sources = {source.name for source in context.manifest.sources}
        self.alerts: tuple[Alert, ...] = ()
        self._bars: dict[str, Progress] = {}
        self._said: set[str] = set()

    def went_to(self, round_: int) -> None:
        """Says so if rounds that were reported are undone."""
        if round_ < self.reported_round:
            self.reported_round = round_
            self._report(Reorg(round_))

    def applied(
        self, block: Block, state: bytes | None, deal: Deal, stages: Mapping[int, bytes] = {}
    ) -> None:
        self.reported_round = block.round
        self._losses.note(block)
        if block.parent and block.standing.orders > block.parent.standing.orders:
            carried = (order for update in block.updates for order in update.orders)
            for order in due_orders(block.parent.standing, carried):
                self._report(OrderApplied(block.round, order.sequence, order.kind))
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
                stages={str(stage): own.hex() for stage, own in stages.items()},
                rate=rate_at(block, self._manifest),
                epochs=epochs_of(deal, sources_in(block.standing, self._manifest)),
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
        if (after.settings, after.schedule.shape) != (before.settings, before.schedule.shape):
            self._report(Notice("run_changed", "The host changed the run's settings."))
        if after.rollback and after.rolled_back_at > before.rolled_back_at:
            message = f"The host rolled the weights back to those of round {after.rollback.round:,}."
            self._report(Notice("run_rolled_back", f"{message} Everyone keeps their credit."))
        known = self._founding_sources | {source.name for source in before.sources}
        for name in (source.name for source in after.sources if source.name not in known):
            self._report(Notice("data_added", f"The host added the data {name}."))
        for one in after.workers:
            if one.admitted and one.key not in before.worker_by_key and round_ - one.admitted < LAPSE_ROUNDS:
                self._report(Admitted(peer_id(one.key), one.admitted))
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
        self._while(
            rules.by_work and head.round == 0,
            "no_members",
            "This run admits peers by their work. It starts once an invited peer trains, "
            "who can check the next. Its host makes an invitation with: distro-bootstrap invite NAME",
        )
        self._while(
            bool(head.standing.settings.is_closed),
            "admission_closed",
            "The host has closed this run to applicants. Members and invited peers train on.",
        )

    def watch(self, checkpoints: Iterable[int], now: float, *, tells: bool) -> None:
        """Brings the `alerts` up to date. `checkpoints` are the rounds whose weights are here."""
        head, last = self._ledger.head, last_round(self._ledger.head.standing, self._rules)
        alerts = self._losses.alerts(head.round, last, checkpoints, can_change=self._manifest.can_change)
        is_late = now - self._ledger.head_since > 2 * self._ledger.current.patience_seconds + 1
        if is_late and head.round and goes_on(head.standing, (), head.round + 1, self._rules):
            alerts.append(stall_alert(head.round))
        for alert in alerts if tells else ():
            if all(alert.kind != old.kind for old in self.alerts):
                self._report(Notice(*alert))
        self.alerts = tuple(alerts)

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
