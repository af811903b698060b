"""Checks that a new run's model can be cut into stages."""

import torch

from ...protocol.errors import FormatError
from ..parameters import fixed
from ..runfile import RunFile
from ..tasks.causal_lm import logits_of
from ..tasks.objective import Draft
from .cutting import count_stage_layers, first_layers, run_stage


@torch.no_grad()
def cut(run_file: RunFile, draft: Draft, stages: int) -> tuple[list[int], int]:
    """Each stage's first layer, and the width of what passes between them."""
    model, no_stages = draft.model, "Leave out stages; peers with small cards then stream the model."
    if len(list(model.parameters())) != len(list(model.named_parameters(remove_duplicate=False))):
        raise run_file.error(
            "this model's embedding and head are tied, so two stages would have to hold them.",
            f"Choose a model with untied ones, such as a preset. Or: {no_stages}",
        )
    if fixed(model):
        raise run_file.error("a model with frozen weights or buffers cannot be cut into stages.", no_stages)
    tokens = torch.tensor([[1, 0]])

    def run_model() -> torch.Tensor:
        logits: torch.Tensor = logits_of(model, tokens) if run_file.model.name else model(tokens)
        return logits

    try:
        if (layers := count_stage_layers(model)) < stages:
            raise run_file.error(
                f"the model has {layers} layers, too few for {stages} stages.", "Use fewer stages."
            )
        model.eval()
        firsts, hidden, width, whole = first_layers(model, stages), None, 0, run_model()
        for stage in range(1, stages + 1):
            width = 0 if hidden is None else hidden.shape[-1]
            hidden = run_stage(model, firsts, stage, hidden, run_model)
        if hidden is None or not torch.allclose(hidden, whole, atol=1e-4):
            raise FormatError("its layers pass on more than their hidden states")
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        raise run_file.error(f"this model cannot be cut into stages: {error!s:.200}.", no_stages) from None
    return firsts, width
