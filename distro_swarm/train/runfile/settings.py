"""A run file's sections and keys, with their types, bounds and defaults."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ...protocol.codec import digest
from ...protocol.data import Url, Weight
from ...protocol.errors import UserError
from ...protocol.limits import MAX_NAME_CHARS, MAX_ROUNDS
from ...protocol.manifest import Name, Rules
from ..presets import MAX_CONTEXT, PRESETS, UNET_PRESETS, LlamaShape, UNetShape
from ..spec import EvaluationSpec, ProjectName, Word
from .rules import derive_rules

RUN_FILE_VERSION = 2  # it only adds keys, so version 1 is read the same way
DEFAULT_ROUNDS = 1_000

Text = Annotated[str, Meta(min_length=1)]


class _Section(msgspec.Struct, frozen=True, omit_defaults=True):
    pass


class RunSection(_Section, frozen=True):
    name: Name = ""
    rounds: Annotated[int, Meta(ge=1, le=MAX_ROUNDS)] = DEFAULT_ROUNDS
    epochs: Annotated[float, Meta(gt=0, le=10_000)] | None = None  # in place of rounds


class ModelSection(_Section, frozen=True):
    preset: str | None = None
    name: Text | None = None
    task: ProjectName | None = None
    weights: Text | None = None
    freeze: Annotated[tuple[Word, ...], Meta(max_length=256)] = ()
    tokenizer: Text | None = None
    context: Annotated[int, Meta(ge=2, le=MAX_CONTEXT)] | None = None
    from_scratch: bool = False
    lora_rank: Annotated[int, Meta(ge=1, le=1024)] | None = None
    lora_alpha: Annotated[int, Meta(ge=1, le=65_536)] | None = None
    lora_targets: Annotated[tuple[Word, ...], Meta(max_length=64)] = ()
    settings: dict[str, Any] = {}
    # Changes to a preset's shape, whose own type holds the bounds.
    layers: int | None = None
    width: int | None = None
    feed_forward: int | None = None
    heads: int | None = None
    kv_heads: int | None = None
    vocabulary: int | None = None
    image_size: int | None = None
    channels: int | None = None
    widths: tuple[int, ...] | None = None


class SourceSection(_Section, frozen=True):
    path: tuple[Text, ...] = ()
    held_out: tuple[Text, ...] = ()
    dataset: Text | None = None
    subset: Text | None = None
    split: Text = "train"
    column: Word | None = None
    prompt_column: Word | None = None
    encoding: Text | None = None
    token_type: Literal["uint16", "uint32"] | None = None
    url: tuple[Url, ...] = ()
    stream: bool = False
    part_tokens: Annotated[int, Meta(ge=1_000, le=2**35)] | None = None
    weight: Weight = 1.0

    @property
    def is_streamed(self) -> bool:
        return self.stream or bool(self.url)


class DataSection(SourceSection, frozen=True):
    private: bool = False


class OptimizerSection(_Section, frozen=True):
    compression: Annotated[float, Meta(ge=8, le=1e6)] | None = None
    lr: Annotated[float, Meta(gt=0, le=1)] | None = None
    weight_decay: Annotated[float, Meta(ge=0, le=1)] | None = None
    whiten: bool | None = None
    stateless: bool = False


@dataclass(frozen=True)
class RunFile:
    path: Path
    run: RunSection
    model: ModelSection
    data: DataSection
    optimizer: OptimizerSection
    swarm: dict[str, Any]
    sources: dict[str, SourceSection] = field(default_factory=dict)  # the [data.NAME] sections
    evaluation: EvaluationSpec | None = None

    @property
    def name(self) -> str:
        return self.run.name or self.path.stem[:MAX_NAME_CHARS]

    @property
    def fingerprint(self) -> bytes:
        """Changes with any setting, but not with comments, order or the file's place."""
        settings: list[object] = [self.run, self.model, self.data, self.optimizer, self.swarm]
        settings += filter(None, (list(self.sources.items()), self.evaluation))
        return digest(msgspec.json.encode(settings, order="sorted"))

    def resolve(self, path: str) -> Path:
        return self.path.parent / os.path.expanduser(path)  # noqa: PTH111 (Path's raises on an unknown user)

    def folder_or_name(self, value: str) -> str:
        """A local folder if there is one of that name, else a name on the Hugging Face Hub."""
        if self.resolve(value).exists():
            return str(self.resolve(value))
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", value):
            raise self.error(f"there is no folder {self.resolve(value)}.", "Correct the path.")
        return value

    def error(self, cause: str, remedy: str) -> UserError:
        return UserError(f"{self.path}: {cause}", remedy)

    @property
    def shape(self) -> LlamaShape | UNetShape | None:
        """The preset with this file's changes to it."""
        if self.model.preset is None:
            return None
        preset = PRESETS.get(self.model.preset) or UNET_PRESETS[self.model.preset]
        sizes = {key: getattr(self.model, key) for key in preset.__struct_fields__}
        sizes = {key: getattr(preset, key) if size is None else size for key, size in sizes.items()}
        try:
            shape: LlamaShape | UNetShape = msgspec.convert(sizes, type(preset))
        except msgspec.ValidationError as error:
            raise self.error(f"in [model], {plainly(error)}.", "Correct that size.") from None
        return shape

    @property
    def can_check(self) -> bool:
        """Whether updates can carry receipts."""
        is_language = not (self.model.task or self.model.preset in UNET_PRESETS)
        return is_language and not (self.data.private or self.swarm.get("stages"))

    def rules(self, parameters: int, sample_tokens: int) -> Rules:
        """The [swarm] section, with defaults that suit a model of this size."""
        try:
            return derive_rules(
                self.run.rounds, parameters, sample_tokens, self.swarm, can_check=self.can_check
            )
        except ValueError as error:
            raise self.error(f"in [swarm], {error}.", "Raise it, or leave it out.") from None


def plainly(error: msgspec.ValidationError) -> str:
    text = str(error).replace(" | null", "").replace("`", "").replace("- at $.", "for ")
    for jargon, word in {
        "int": "a whole number",
        "float": "a number",
        "str": "text",
        "bool": "true or false",
    }.items():
        text = re.sub(rf"\b{jargon}\b", word, text)
    return text[0].lower() + text[1:]
