"""Which of a model's tensors are trained, and which are fixed. A tied tensor appears once."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from statistics import median

from torch import Tensor, nn

SAMPLED_ROWS = 256

Weights = Iterable[tuple[str, Tensor]]


def freeze(model: nn.Module, patterns: Sequence[str]) -> list[str]:
    """Freezes the parameters that a pattern names. Returns the patterns that named none."""
    unused = dict.fromkeys(patterns)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        for pattern in patterns:
            if fnmatchcase(f".{name}.", f"*.{pattern}.*"):
                parameter.requires_grad_(False)
                unused.pop(pattern, None)
    return list(unused)


def trained(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def count_layers(model: nn.Module) -> int:
    """The longest stack of blocks."""
    stacks = (one for one in model.modules() if isinstance(one, nn.ModuleList | nn.Sequential))
    return max(map(len, stacks), default=1)


def weight_size(parameters: Iterable[Tensor]) -> float:
    """The median RMS of the matrices, from the start of each, to two digits. Infinity if none has values."""
    starts = (one.detach()[:SAMPLED_ROWS] for one in parameters if one.ndim > 1 and not one.is_meta)
    sizes = [float(one.float().square().mean().sqrt()) for one in starts]
    return float(f"{median([size for size in sizes if size > 0] or [math.inf]):.2g}")


@contextmanager
def lent(parameters: Mapping[str, nn.Parameter], weights: Weights) -> Iterator[None]:
    """Points the parameters at other weights for a while, in their own type and on their own device."""
    own = {name: parameter.data for name, parameter in parameters.items()}
    try:
        for name, tensor in weights:
            parameters[name].data = tensor.to(own[name])
        yield
    finally:
        for name, parameter in parameters.items():
            parameter.data = own[name]


def fixed(model: nn.Module, chosen: Mapping[str, nn.Parameter] | None = None) -> dict[str, Tensor]:
    """Parameters that are frozen, or else not among the `chosen`, and the buffers of a saved model."""
    left_out = chosen or trained(model)
    tensors: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if name not in left_out}
    saved = model.state_dict(keep_vars=True)
    return tensors | {name: buffer for name, buffer in model.named_buffers() if name in saved}
