"""Next-token loss that never holds all of a batch's logits: for a large vocabulary they dwarf the model."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...optim.transfers import is_out_of_memory

IGNORED = -100
LOGITS_AT_ONCE = 1 << 25


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    flat = logits.flatten(0, -2).float()
    return F.cross_entropy(flat, targets.flatten(), ignore_index=IGNORED, reduction="none")


def losses_in_parts(
    head: nn.Module, run_model: Callable[[], Tensor], targets: Tensor, vocabulary: int
) -> Tensor | None:
    """Runs a model with a head that gives each token's loss, from a few tokens' logits at a time.

    None if the model changes what its head gives, as by capping or scaling it.
    """
    project, rows, given = head.forward, max(1, LOGITS_AT_ONCE // vocabulary), []

    def part_losses(hidden: Tensor, own: Tensor) -> Tensor:
        return token_losses(project(hidden), own)

    def losses(hidden: Tensor) -> Tensor:
        parts = zip(hidden.flatten(0, -2).split(rows), targets.flatten().split(rows), strict=True)
        found = [
            checkpoint(part_losses, *part, use_reentrant=False, preserve_rng_state=False) for part in parts
        ]
        given.append(torch.cat(found).view(*targets.shape, 1))
        return given[-1]

    head.forward = losses
    try:
        output = run_model()
    except (RuntimeError, ValueError, IndexError) as error:  # a true fault shows again with whole logits
        if is_out_of_memory(error):
            raise
        return None
    finally:
        head.forward = project
    return output if len(given) == 1 and output is given[0] and not output._version else None
