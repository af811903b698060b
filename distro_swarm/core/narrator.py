"""Says what a node is waiting for, so that a quiet spell never looks like a hang."""

from collections.abc import Callable, Collection

from ..ledger.ledger import Ledger
from ..net.fetch.blobs import Downloads
from ..net.neighbours import Neighbours
from ..protocol.reports import Notice, Progress, Report


class Narrator:
    def __init__(
        self, ledger: Ledger, downloads: Downloads, neighbours: Neighbours, report: Callable[[Report], None]
    ) -> None:
        self._ledger, self._downloads, self._report = ledger, downloads, report
        self._neighbours = neighbours
        self._bars: dict[str, Progress] = {}
        self._said: set[str] = set()

    def tick(
        self, weights: bytes | None, assets: Collection[bytes], position: int | None, now: float
    ) -> None:
        head, rules = self._ledger.head, self._ledger.rules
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

    def tell_of_damage(self) -> None:
        self._while(
            True,
            "damaged_chunks",
            "Some weights or data on this disk were damaged. This node fetches what it needs again. If no "
            "node has them, `distro-bootstrap host RUN.toml` rebuilds the data and the first weights.",
        )

    def _download(self, label: str, blobs: Collection[bytes]) -> None:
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
