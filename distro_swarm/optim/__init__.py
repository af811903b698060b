"""DisTrO: tiny updates from gradients, and their bit-exact application. Imports torch only on use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .apply import apply_round as apply_round
    from .compressor import Compressor as Compressor
    from .contribution import Contribution as Contribution
    from .contribution import NonFiniteGradient as NonFiniteGradient
    from .fingerprint import checksum as checksum
    from .layout import Layout as Layout
    from .optimizer import DisTrO as DisTrO
    from .recipe import Recipe as Recipe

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
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
