"""Cuts a decoder into stages, and runs one of them."""

from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any

from torch import Tensor, nn

from ...protocol.errors import FormatError


class _Reached(Exception):
    """The stage's last layer is done."""


def _layer_list(model: nn.Module) -> tuple[str, nn.ModuleList]:
    lists = [(name, one) for name, one in model.named_modules() if isinstance(one, nn.ModuleList)]
    if not lists:
        raise FormatError("the model has no list of layers")
    return max(lists, key=lambda pair: sum(one.numel() for one in pair[1].parameters()))


def _layer_numbers(model: nn.Module) -> dict[str, int]:
    """Each parameter's. Those before the layers go with the first, and those after them with the last."""
    (prefix, layers), numbers, outside = _layer_list(model), {}, 0
    for name, _ in model.named_parameters():
        if name.startswith(f"{prefix}."):
            numbers[name], outside = int(name[len(prefix) + 1 :].partition(".")[0]), len(layers) - 1
        else:
            numbers[name] = outside
    return numbers


def count_stage_layers(model: nn.Module) -> int:
    return len(_layer_list(model)[1])


def first_layers(model: nn.Module, stages: int) -> list[int]:
    """Of stages that are as equal in their parameters as whole layers allow."""
    sizes, numbers = [0] * count_stage_layers(model), _layer_numbers(model)
    for name, parameter in model.named_parameters():
        sizes[numbers[name]] += parameter.numel()
    before, firsts = list(accumulate(sizes, initial=0)), [0]
    for stage in range(1, stages):
        allowed = range(firsts[-1] + 1, len(sizes) - (stages - stage) + 1)
        firsts.append(min(allowed, key=lambda at: abs(before[at] - before[-1] * stage / stages)))
    return firsts


def names_by_stage(model: nn.Module, firsts: Sequence[int]) -> list[list[str]]:
    if list(firsts) != sorted(set(firsts)) or firsts[0] or firsts[-1] >= count_stage_layers(model):
        raise FormatError("the run's stages do not fit its model")
    names: list[list[str]] = [[] for _ in firsts]
    for name, layer in _layer_numbers(model).items():
        names[bisect(firsts, layer) - 1].append(name)
    return names


@contextmanager
def _replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own, module.forward = module.forward, forward
    try:
        yield
    finally:
        module.forward = own


def run_stage(
    model: nn.Module,
    firsts: Sequence[int],
    stage: int,
    hidden: Tensor | None,
    run_model: Callable[[], Tensor],
) -> Tensor:
    """The stage's last hidden states, or for the last stage what `run_model` gives.

    It goes through the model's own code, which makes the masks and the positions. The layers before the
    stage are skipped, and its first layer gets `hidden` in place of their output.
    """
    _, layers = _layer_list(model)

    def stop(_: nn.Module, __: object, output: Any) -> None:
        raise _Reached(output[0] if isinstance(output, tuple) else output)

    with ExitStack() as stack:
        if hidden is not None:
            blank, own = hidden.detach(), set(layers.modules())
            for module in model.modules():
                if isinstance(module, nn.Embedding) and module not in own:
                    empty = blank.new_zeros(*blank.shape[:2], module.embedding_dim)
                    stack.enter_context(_replaced(module, lambda *_, empty=empty, **__: empty))
            for layer in list(layers)[: firsts[stage - 1]]:
                stack.enter_context(_replaced(layer, lambda *_, **__: blank))
            first = layers[firsts[stage - 1]]
            stack.enter_context(first.register_forward_pre_hook(lambda _, given: (hidden, *given[1:])))
        if stage < len(firsts):
            stack.enter_context(layers[firsts[stage] - 1].register_forward_hook(stop))
        try:
            return run_model()
        except _Reached as reached:
            output: Tensor = reached.args[0]
            return output
