"""What a node's core and its simulator need of the optimizer. Free of torch."""

from typing import NamedTuple


class Contribution(NamedTuple):
    """One update's part in a round."""

    payload: bytes
    tokens: int
    staleness: int  # rounds applied since the weights it was computed on


class NonFiniteGradient(ArithmeticError):
    """A gradient held NaN or infinity, or is too large to square. The momentum is as it was."""
