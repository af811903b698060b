"""Heavy dependencies are optional; a missing one gives its install line."""

from importlib.util import find_spec

from ..protocol.errors import UserError
from .installation import extra_command

_EXTRAS = {
    "transformers": "hf",
    "tokenizers": "hf",
    "peft": "hf",
    "pyarrow": "data",
    "datasets": "data",
    "diffusers": "diffusion",
    "PIL": "diffusion",
    "lm_eval": "eval",
    "accelerate": "eval",
    "tensorboard": "tensorboard",
}


def require(module: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise UserError(
            f"{purpose} needs the Python package {module}, which is not installed.",
            f"Run: {extra_command(_EXTRAS[module])}",
        )
