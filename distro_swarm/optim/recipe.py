"""The optimizer settings that all peers of a run must agree on. Needs no torch."""

from fractions import Fraction
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta

from ..protocol.codec import decode_map
from ..protocol.errors import UserError

PAYLOAD_VERSION = 1  # covers the payload's bytes and the arithmetic that applies them
MAX_WARMUP_ROUNDS = 2_000


class Recipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Make one with `pretraining` or `finetuning`."""

    compression: Annotated[float, Meta(ge=8, le=1e6)]  # bf16 gradient bytes / payload bytes, at least
    lr: Annotated[float, Meta(gt=0, le=1)]
    weight_decay: Annotated[float, Meta(ge=0, le=1)]
    whiten: bool
    stateless: bool  # keep no momentum between rounds
    damp: bool = False  # shrink the steepest directions, where whitening does not

    @classmethod
    def pretraining(
        cls,
        compression: float = 857,
        lr: float | None = None,
        weight_decay: float | None = None,
        whiten: bool | None = None,
        stateless: bool = False,
    ) -> Self:
        """For training from random weights. `None` takes the default."""
        return cls._chosen(
            compression=compression,
            lr=3e-3 if lr is None else lr,
            weight_decay=0.1 if weight_decay is None else weight_decay,
            whiten=True if whiten is None else whiten,
            stateless=stateless,
        )

    @classmethod
    def finetuning(
        cls,
        compression: float = 10_000,
        lr: float | None = None,
        weight_decay: float | None = None,
        whiten: bool | None = None,
        stateless: bool = False,
        layers: int = 24,
    ) -> Self:
        """For adapting a trained model. `None` takes the default, whose rate falls with the `layers`."""
        return cls._chosen(
            compression=compression,
            lr=4.5e-3 / max(layers, 6) if lr is None else lr,
            weight_decay=0.0 if weight_decay is None else weight_decay,
            whiten=False if whiten is None else whiten,
            stateless=stateless,
            damp=True,
        )

    @classmethod
    def _chosen(cls, **settings: object) -> Self:
        try:
            return msgspec.convert(settings, cls)
        except msgspec.ValidationError as error:
            raise UserError(
                f"An optimizer setting is not valid: {str(error).replace('$.', '')}.",
                "Use a compression of 8 to 1,000,000, an lr in (0, 1] and a weight_decay in [0, 1].",
            ) from None

    def to_wire(self) -> dict[str, Any]:
        return {"version": PAYLOAD_VERSION, **msgspec.structs.asdict(self)}

    @classmethod
    def from_wire(cls, wire: dict[str, Any]) -> Self:
        """The recipe in an untrusted manifest. Raises `FormatError`."""
        return decode_map(wire, cls, "the optimizer recipe", PAYLOAD_VERSION)

    def rate(self, round: int, rounds: int) -> float:
        """The step size of a 1-based round: a warm-up, a plateau, then a line down over the last half.

        Rational arithmetic, rounded once, is the same everywhere.
        """
        round = min(max(round, 1), rounds)
        warmup = min(max(rounds // 20, 1), MAX_WARMUP_ROUNDS)
        if round <= warmup:
            return float(Fraction(self.lr) * Fraction(round, warmup))
        return float(
            Fraction(self.lr) * min(Fraction(1), Fraction(2 * (rounds + 1 - round), rounds + 1 - warmup))
        )
