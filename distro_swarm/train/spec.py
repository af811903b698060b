"""The manifest's `task` map: what is trained, and on what. It comes from the network, so it is bounded."""

from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta

from ..protocol.codec import Hash, decode_map
from ..protocol.errors import FormatError
from ..protocol.manifest import Manifest
from .presets import MAX_CONTEXT, LlamaShape, UNetShape

TASK_VERSION = 2  # added kv_heads and evaluation

GPT4ALL = ("arc_challenge", "arc_easy", "boolq", "hellaswag", "openbookqa", "piqa", "winogrande")

Word = Annotated[str, Meta(min_length=1, max_length=200)]
# What may follow `pip install` in a message: a bare project name, never a URL, path or option.
ProjectName = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,99}\Z")]
AssetName = Literal["config", "frozen", "held_out", "tokenizer"]


class _Part(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="kind"):
    pass


class LlamaSpec(_Part, frozen=True, tag="llama"):
    shape: LlamaShape


class Lora(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    rank: Annotated[int, Meta(ge=1, le=1024)]
    alpha: Annotated[int, Meta(ge=1, le=65_536)]
    targets: Annotated[tuple[Word, ...], Meta(max_length=64)]  # none: every linear layer but the head


class TransformersSpec(_Part, frozen=True, tag="transformers"):
    context: Annotated[int, Meta(ge=2, le=MAX_CONTEXT)]
    lora: Lora | None


class UNetSpec(_Part, frozen=True, tag="unet"):
    shape: UNetShape


class PluginSpec(_Part, frozen=True, tag="plugin"):
    entry_point: ProjectName
    package: ProjectName
    settings: dict[str, Any]


class LoopSpec(_Part, frozen=True, tag="loop"):
    """The model, data and loss are in each peer's own script."""


ModelSpec = LlamaSpec | TransformersSpec | UNetSpec | PluginSpec | LoopSpec


class Extent(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How items (tokens or images) lie in shards: each holds `per_shard`, the last one the rest."""

    items: Annotated[int, Meta(ge=1, le=2**50)]
    per_shard: Annotated[int, Meta(ge=1, le=2**24)]

    @property
    def shards(self) -> int:
        return -(-self.items // self.per_shard)


class EvaluationSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """What an evaluator runs at each checkpoint. A task is a name, and never a path."""

    tasks: Annotated[
        tuple[Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,63}\Z")], ...], Meta(max_length=16)
    ] = ()
    limit: Annotated[int, Meta(ge=1, le=10**9)] | None = None  # samples of each task
    prompts: Annotated[tuple[Annotated[str, Meta(max_length=1_000)], ...], Meta(max_length=8)] = ()
    chat: bool = False
    max_tokens: Annotated[int, Meta(ge=1, le=400)] = 60

    @property
    def task_names(self) -> list[str]:
        names = (name for task in self.tasks for name in (GPT4ALL if task.lower() == "gpt4all" else [task]))
        return list(dict.fromkeys(names))


class TaskSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    model: ModelSpec
    assets: dict[AssetName, Hash] = {}
    extent: Extent | None = None  # of the manifest's `shards`, in a run of release 0.1
    private: bool = False  # each peer brings its own
    column: Word | None = None  # where private tables keep their text
    token_type: Literal["uint16", "uint32"] | None = None  # of private token files
    freeze: Annotated[tuple[Word, ...], Meta(max_length=256)] = ()  # name patterns
    evaluation: EvaluationSpec | None = None

    def to_wire(self) -> dict[str, Any]:
        plain = msgspec.msgpack.decode(msgspec.msgpack.encode(self))  # lists, as the wire gives back
        if self.evaluation is None:
            del plain["evaluation"]
        return {"version": self._version, **plain}

    @property
    def _version(self) -> int:
        """The oldest that can say this task, so that earlier releases join whatever they can train."""
        return (
            2 if self.evaluation or (isinstance(self.model, LlamaSpec) and self.model.shape.kv_heads) else 1
        )

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        spec = decode_map(manifest.task, cls, "the run's task", TASK_VERSION)
        if (version := manifest.task["version"]) < spec._version:
            raise FormatError(f"the run's task has settings that version {version} lacks")
        if not set(spec.assets.values()) <= set(manifest.assets):
            raise FormatError("the run's task names an asset that its manifest lacks")
        if len(manifest.shards) != (spec.extent.shards if spec.extent else 0):
            raise FormatError("the run's task and its manifest disagree on the number of shards")
        return spec
