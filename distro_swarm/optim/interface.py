"""What a backend offers. `plain` documents each function; `fast` and `gpu.backend` are the other two."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from .coding import Code, Indexed
from .groups import Segments
from .steps import Ballot, Move


class Backend(Protocol):
    def index(self, payloads: Sequence[tuple[Code, bytes]]) -> list[Indexed | None]: ...

    def energies(self, talls: Sequence[Tensor]) -> tuple[Tensor, Tensor]: ...

    def accumulate(
        self,
        segments: Segments,
        decay: float,
        talls: Sequence[Tensor],
        lines: Tensor,
        columns: Tensor,
        basis: int,
    ) -> Tensor: ...

    def candidates(
        self, segments: Segments, peaks: Tensor, basis: int, counts: Sequence[int]
    ) -> tuple[Tensor, Tensor]: ...

    def strongest(self, entries: Tensor, sizes: Tensor, count: int) -> tuple[Tensor, Tensor]: ...

    def add_patterns(self, momentum: Tensor, entries: Tensor, basis: int, amount: float) -> None: ...

    def look_ahead(
        self, segments: Segments, weights: Sequence[Tensor], outs: Sequence[Tensor], stride: Tensor
    ) -> None: ...

    def step(self, moves: Sequence[Move], ballots: Sequence[Ballot]) -> None: ...

    def digests(self, tensors: Sequence[Tensor]) -> list[str]: ...
