"""DisTrO: tiny updates from gradients, and their bit-exact application. Imports torch only on use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .apply import apply_round
    from .compressor import Compressor
    from .contribution import Contribution, NonFiniteGradient
    from .fingerprint import checksum
    from .layout import Layout
    from .optimizer import DisTrO
    from .recipe import Recipe

_HOMES = {
    "Compressor": "compressor",
    "Contribution": "contribution",
    "DisTrO": "optimizer",
    "Layout": "layout",
    "NonFiniteGradient": "contribution",
    "Recipe": "recipe",
    "apply_round": "apply",
    "checksum": "fingerprint",
}
__all__ = [
    "Compressor",
    "Contribution",
    "DisTrO",
    "Layout",
    "NonFiniteGradient",
    "Recipe",
    "apply_round",
    "checksum",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
