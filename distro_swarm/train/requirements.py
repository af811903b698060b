"""What a machine needs to train in a run. Free of torch, so a joiner hears of a lack before any download."""

from contextlib import suppress
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path

from ..protocol.errors import FormatError, UserError
from ..protocol.manifest import Manifest
from .data.sources import Source
from .installation import extra_command, install_command
from .spec import LlamaSpec, LoopSpec, PluginSpec, TaskSpec, TransformersSpec, UNetSpec

ENTRY_POINT_GROUP = "distro_swarm.tasks"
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
    "wandb": "wandb",
    "opacus": "privacy",
    "huggingface_hub": "hf",
}


def require(module: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise UserError(
            f"{purpose} needs the Python package {module}, which is not installed.",
            f"Run: {extra_command(_EXTRAS[module])}",
        )


def check_can_train(manifest: Manifest, private_data: Path | None) -> None:
    spec = TaskSpec.of(manifest)
    match spec.model:
        case TransformersSpec(lora=lora):
            require("transformers", "This run's model")
            if lora:
                require("peft", "LoRA")
        case UNetSpec():
            require("diffusers", "A diffusion run")
        case PluginSpec():
            installed_task(spec.model)
        case LoopSpec():
            raise script_needed()
    check_private_data(spec, private_data)
    if spec.private and private_data is None:
        raise private_data_needed()


def can_stream(manifest: Manifest) -> bool:
    """Whether its model is a decoder, which a peer can run a layer at a time."""
    with suppress(FormatError):
        return isinstance(TaskSpec.of(manifest).model, LlamaSpec | TransformersSpec)
    return False


def check_private_data(spec: TaskSpec, private_data: Path | None) -> None:
    if private_data is None:
        return
    if not spec.private:
        raise UserError("This run trains on the swarm's data, not on each peer's own.", "Leave out --data.")
    Source((private_data,)).files()


def private_data_needed() -> UserError:
    return UserError(
        "In this run each peer trains on its own private data, and none was given.", "Add --data PATH."
    )


def script_needed() -> UserError:
    return UserError(
        "This run's model lives in a Python script, not in the swarm.",
        "Get that script from the run's author, and run it with this address.",
    )


def installed_task(spec: PluginSpec) -> EntryPoint:
    return find_task(
        spec.entry_point,
        f"It comes in the package {spec.package}. That is code: if you trust the run's author, "
        f"ask where to get it, then run: {install_command(spec.package)}",
    )


def find_task(name: str, remedy: str) -> EntryPoint:
    for entry in entry_points(group=ENTRY_POINT_GROUP, name=name):
        return entry
    raise UserError(f"The task {name!r} is not installed on this machine.", remedy)
