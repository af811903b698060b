"""A run's config asset: a transformers config that can name no code, with the host's facts beside it."""

import json
import re
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from torch import nn

from ...protocol.codec import digest
from ...protocol.errors import FormatError, UserError
from ...protocol.origin import REPOSITORY
from ..installation import install_command

_FACTS_KEY = "_swarm"  # the first release drops every key that starts with "_"
_LIBRARIES = ("transformers", "peft", "tokenizers", "torch")
MAX_REPEATS = 1_024  # layers or experts; each costs memory even as a shape
# Through these a config can name code, a kernel or a model to download.
_ACTIVE_KEYS = (
    "auto_map",
    "custom_",
    "implementation",
    "backbone",
    "quantization",
    "name_or_path",
    "transformers_",
)


def inert(value: Any) -> Any:
    """A config with only the keys that describe an architecture."""
    if isinstance(value, list):
        return [inert(item) for item in value]
    if not isinstance(value, dict):
        return value
    for key, item in value.items():
        if (
            type(item) is int
            and item > MAX_REPEATS
            and key.endswith(("layer", "layers", "experts", "blocks", "labels"))
        ):
            raise FormatError(f"the model's {key!r:.40} is over the limit of {MAX_REPEATS}")
        if key == "model_type" and "timm" in str(item):
            raise FormatError("the model wraps a timm model, which may download files")
    return {key: inert(item) for key, item in value.items() if not _is_active(key, item)}


def _is_active(key: str, value: Any) -> bool:
    """Keys that start with "_" are mostly the library's own. A few describe a layer, and hold a number."""
    is_private = key.startswith("__") or (key.startswith("_") and not isinstance(value, int | float))
    return is_private or any(word in key for word in _ACTIVE_KEYS)


class Facts(msgspec.Struct, frozen=True):
    """All empty in a run that the first release founded. Later fields are ignored."""

    generation: dict[str, Any] = {}  # generation_config.json
    versions: dict[str, str] = {}  # of the host's libraries
    shapes: str | None = None  # of the host's model
    name: Annotated[str, Meta(pattern=REPOSITORY)] | None = (
        None  # on the Hub, of the model that it started from
    )


def shapes_of(model: nn.Module) -> str:
    """A digest of the parameters' names and shapes, in which tied ones appear once."""
    return digest(
        json.dumps(sorted((name, one.shape) for name, one in model.named_parameters())).encode()
    ).hex()


def describe(config: dict[str, Any], generation: dict[str, Any], model: nn.Module, name: str = "") -> bytes:
    versions = {library: found for library in _LIBRARIES if (found := _installed(library))}
    is_on_hub = re.match(REPOSITORY, name) and not Path(name).exists()
    facts = Facts(inert(generation), versions, shapes_of(model), name if is_on_hub else None)
    return json.dumps(
        {**inert(json.loads(json.dumps(config))), _FACTS_KEY: msgspec.to_builtins(facts)}
    ).encode()


def read_description(asset: bytes) -> tuple[dict[str, Any], Facts]:
    try:
        config = json.loads(asset)
        facts = msgspec.convert(config.get(_FACTS_KEY) or {}, Facts)
        return inert(config), msgspec.structs.replace(facts, generation=inert(facts.generation))
    except (ValueError, AttributeError, RecursionError) as error:
        raise FormatError(f"the run's config is not valid: {error!s:.200}") from None


def _installed(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None


def _release(text: str | None) -> tuple[int, ...]:
    """Only its leading numbers, since a stranger's text is about to be part of a command."""
    found = re.match(r"[0-9]{1,4}(\.[0-9]{1,4}){1,3}", text or "")
    return tuple(map(int, found[0].split("."))) if found else ()


def version_mismatch(facts: Facts, libraries: list[str], reason: str) -> UserError | None:
    """For a model that could not be built: the error that names the host's versions, if they are others."""
    ours, theirs, wanted = [], [], []
    for name in libraries:
        own, hosts = _release(_installed(name)), _release(facts.versions.get(name))
        if hosts and own != hosts:
            spelled = ".".join(map(str, hosts))
            ours.append(f"{name} {_installed(name)}")
            theirs.append(f"{name} {spelled}")
            wanted.append(name + (">=" if own < hosts else "==") + spelled)
    if not wanted:
        return None
    return UserError(
        f"The run was founded with {' and '.join(theirs)}, "
        f"and this machine has {' and '.join(ours)}: {reason}.",
        f"Run: {install_command(*wanted)}",
    )
