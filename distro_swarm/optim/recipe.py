"""The optimizer settings that all peers of a run must agree on. Needs no torch."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta

from ..protocol.changes import MAX_WARMUP_ROUNDS, Schedule, Settings
from ..protocol.codec import decode_map
from ..protocol.errors import FormatError, UserError

PAYLOAD_VERSION = 2  # covers the payload's bytes and the arithmetic that applies them
_ADDED = {"least_warmup", "groups", "follows_swarm"}  # in version 2
SMALL_SWARM = 4  # updates in a round, up to which a step has its full length
FINETUNING_WARMUP_ROUNDS = 10  # at the full rate, the first steps damage a trained model
MOST_RELATIVE_RATE = 3e-3  # in a fine-tune; models differ tenfold in the size of their weights


class Group(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Parameters with a rate or a decay of their own."""

    scale: Annotated[float, Meta(ge=0, le=1)]  # of the recipe's rate
    weight_decay: Annotated[float, Meta(ge=0, le=1)]
    names: tuple[str, ...]


class Recipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Make one with `pretraining` or `finetuning`."""

    compression: Annotated[float, Meta(ge=8, le=1e6)]  # bf16 gradient bytes / payload bytes, at least
    lr: Annotated[float, Meta(gt=0, le=1)]
    weight_decay: Annotated[float, Meta(ge=0, le=1)]
    whiten: bool
    stateless: bool  # keep no momentum between rounds
    damp: bool = False  # shrink the steepest directions, where whitening does not
    least_warmup: Annotated[int, Meta(ge=0, le=MAX_WARMUP_ROUNDS)] = 0  # rounds, for a lone peer
    groups: Annotated[tuple[Group, ...], Meta(max_length=1_024)] = ()
    follows_swarm: bool = False  # a larger one takes shorter steps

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
            lr=4.5e-3 if lr is None else lr,
            weight_decay=0.1 if weight_decay is None else weight_decay,
            whiten=True if whiten is None else whiten,
            stateless=stateless,
            follows_swarm=whiten is not False and not stateless,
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
        weight_size: float = math.inf,
    ) -> Self:
        """For adapting a trained model. `None` takes the default.

        The default rate falls with the `layers`, and is at most a small share of the weights' RMS.
        """
        default_lr = min(4.5e-3 / max(layers, 6), MOST_RELATIVE_RATE * weight_size)
        return cls._chosen(
            compression=compression,
            lr=default_lr if lr is None else lr,
            weight_decay=0.0 if weight_decay is None else weight_decay,
            whiten=False if whiten is None else whiten,
            stateless=stateless,
            damp=True,
            least_warmup=FINETUNING_WARMUP_ROUNDS,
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
        """In the oldest version that can say it."""
        wire = {"version": PAYLOAD_VERSION, **msgspec.structs.asdict(self)}
        wire["groups"] = msgspec.msgpack.decode(msgspec.msgpack.encode(self.groups))  # lists, as on the wire
        for added in _ADDED:
            if not wire[added]:
                del wire[added]
        wire["version"] = PAYLOAD_VERSION if wire.keys() & _ADDED else 1
        return wire

    @classmethod
    def from_wire(cls, wire: dict[str, Any]) -> Self:
        """The recipe in an untrusted manifest. Raises `FormatError`."""
        recipe = decode_map(wire, cls, "the optimizer recipe", PAYLOAD_VERSION)
        if wire["version"] == 1 and wire.keys() & _ADDED:
            raise FormatError("the optimizer recipe has a setting that version 1 lacks")
        return recipe

    def changed(self, settings: Settings) -> Self:
        decay = self.weight_decay if settings.weight_decay is None else settings.weight_decay
        return msgspec.structs.replace(self, lr=settings.lr or self.lr, weight_decay=decay)

    def rate(self, round: int, rounds: int, updates: int = 1, schedule: Schedule | None = None) -> float:
        """The step size of a 1-based round. Rational arithmetic, rounded once, is the same everywhere.

        A run's first updates all point one way, so their step grows as the root of their number, and the
        least warm-up grows with it.
        """
        rise = Fraction(min(max(round, 1), rounds), max(math.isqrt(self.least_warmup**2 * updates), 1))
        return float(Fraction(self.lr) * min(rise, (schedule or Schedule()).share_at(round, rounds)))

    def shortening(self, weights: Sequence[int]) -> float:
        """Of a step, whose updates have these weights. IEEE 754 fixes the result of `/` and `sqrt`.

        What the momenta agree on grows in a step as the root of their number, so a large swarm overshoots.
        Looking further ahead would stop that too, but adds noise to every gradient.
        """
        if not self.follows_swarm:
            return 1.0
        # The number of equal updates that these are worth is (Σw)² / Σw².
        return math.sqrt(math.sqrt(min(1, SMALL_SWARM * sum(w * w for w in weights) / sum(weights) ** 2)))
