"""The run file: a short TOML file from which a run is built. docs/run-file.md lists every key."""

import codecs
import difflib
import json
import math
import os
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ..protocol.codec import digest
from ..protocol.errors import UserError
from ..protocol.limits import KIB, MAX_NAME_CHARS, MAX_ROUNDS
from ..protocol.manifest import Name, Rules
from .presets import MAX_CONTEXT, PRESET_NAMES, PRESETS, UNET_PRESETS, LlamaShape, UNetShape
from .spec import ProjectName, Word

RUN_FILE_VERSION = 1
MAX_RUN_FILE_BYTES = 256 * KIB
DEFAULT_ROUNDS = 1_000

Text = Annotated[str, Meta(min_length=1)]


class _Section(msgspec.Struct, frozen=True, omit_defaults=True):
    pass


class RunSection(_Section, frozen=True):
    name: Name = ""
    rounds: Annotated[int, Meta(ge=1, le=MAX_ROUNDS)] = DEFAULT_ROUNDS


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
    vocabulary: int | None = None
    image_size: int | None = None
    channels: int | None = None
    widths: tuple[int, ...] | None = None


class DataSection(_Section, frozen=True):
    path: tuple[Text, ...] = ()
    held_out: tuple[Text, ...] = ()
    dataset: Text | None = None
    subset: Text | None = None
    split: Text = "train"
    column: Word | None = None
    encoding: Text | None = None
    token_type: Literal["uint16", "uint32"] | None = None
    private: bool = False


class OptimizerSection(_Section, frozen=True):
    compression: Annotated[float, Meta(ge=8, le=1e6)] | None = None
    lr: Annotated[float, Meta(gt=0, le=1)] | None = None
    weight_decay: Annotated[float, Meta(ge=0, le=1)] | None = None
    whiten: bool | None = None
    stateless: bool = False


def _types(section: type[msgspec.Struct]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(section)}


_KEYS = {
    "run": _types(RunSection),
    "model": _types(ModelSection),
    "data": _types(DataSection),
    "optimizer": _types(OptimizerSection),
    "swarm": {key: kind for key, kind in _types(Rules).items() if key != "rounds"},
}
_LIST_KEYS = {"path", "held_out", "freeze", "lora_targets"}  # one string stands for a list of one
_MODEL_KEYS = {
    "a Llama preset": {"preset", "weights", "freeze", "tokenizer", *LlamaShape.__struct_fields__},
    "a UNet preset": {"preset", "weights", "freeze", *UNetShape.__struct_fields__},
    "a Hugging Face model": {
        *("name", "freeze", "tokenizer", "context", "from_scratch"),
        *("lora_rank", "lora_alpha", "lora_targets"),
    },
    "your own task": {"task", "weights", "freeze", "settings"},
}


@dataclass(frozen=True)
class RunFile:
    path: Path
    run: RunSection
    model: ModelSection
    data: DataSection
    optimizer: OptimizerSection
    swarm: dict[str, Any]

    @property
    def name(self) -> str:
        return self.run.name or self.path.stem[:MAX_NAME_CHARS]

    @property
    def fingerprint(self) -> bytes:
        """Changes with any setting, but not with comments, order or the file's place."""
        settings = [self.run, self.model, self.data, self.optimizer, self.swarm]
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
            raise self.error(f"in [model], {_plainly(error)}.", "Correct that size.") from None
        return shape

    def rules(self, parameters: int, sample_tokens: int) -> Rules:
        """The [swarm] section, with defaults that suit a model of this size."""
        try:
            return derive_rules(self.run.rounds, parameters, sample_tokens, self.swarm)
        except ValueError as error:
            raise self.error(f"in [swarm], {error}.", "Raise it, or leave it out.") from None


def derive_rules(rounds: int, parameters: int, sample_tokens: int, chosen: dict[str, Any]) -> Rules:
    """Larger models get longer rounds, and a cap that only a fast GPU reaches."""
    if parameters < 2e6:
        seconds, cap = 2.0, 8 * sample_tokens if sample_tokens > 1 else 32
    else:
        seconds = 5.0 if parameters < 1e7 else 15.0 if parameters < 5e8 else 60.0
        cap = (128 if parameters < 1e7 else 512) * sample_tokens
    seconds = chosen.get("round_seconds", seconds)
    grace = chosen.get("grace_seconds", max(0.5, seconds / 5))
    defaults = {
        "round_seconds": seconds,
        "token_cap": cap,
        "grace_seconds": grace,
        "patience_seconds": min(max(2.5 * seconds, seconds + 4 * grace, 5.0), 86_400.0),
    }
    return msgspec.convert(msgspec.structs.astuple(Rules(rounds=rounds, **defaults | chosen)), Rules)


def load_run_file(path: Path | str) -> RunFile:
    path = Path(path)
    return _parse(path, _read(path))


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_RUN_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(
            f"Cannot read the run file {path}: {error.strerror}.",
            f"Make one with: distro-bootstrap init {path}",
        ) from None
    if len(raw) > MAX_RUN_FILE_BYTES:
        raise UserError(
            f"{path} is over {MAX_RUN_FILE_BYTES // KIB} KiB, too large for a run file.",
            "Pass the TOML file that `distro-bootstrap init` wrote.",
        )
    try:
        text = raw.decode(
            "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        )
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}, is not UTF-8 text.", "Save the file as UTF-8.") from None
    return re.sub(r"\r+\n|\r", "\n", text)


def _parse(path: Path, text: str) -> RunFile:
    try:
        document = _lowered(path, tomllib.loads(text))
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is not valid TOML: {error}.",
            "Write each setting as key = value, with text in straight quotes ('...' around a Windows path).",
        ) from None
    version = document.pop("version", RUN_FILE_VERSION)
    if version != RUN_FILE_VERSION:
        raise UserError(
            f"{path} has version {version!r:.20}, and this release reads version {RUN_FILE_VERSION}.",
            "Upgrade distro-swarm, or write a new file with `distro-bootstrap init`.",
        )
    for name, table in document.items():
        if name not in _KEYS or not isinstance(table, dict):
            raise UserError(f"{path}: {name!r} is not a section.", _suggestion(name, None))
    found = {name: _section(path, name, document.get(name, {})) for name in _KEYS}
    run_file = RunFile(
        path,
        RunSection(**found["run"]),
        ModelSection(**found["model"]),
        DataSection(**found["data"]),
        OptimizerSection(**found["optimizer"]),
        found["swarm"],
    )
    _check_model(run_file, set(found["model"]))
    _check_data(run_file)
    run_file.rules(getattr(run_file.shape, "parameters", 1), 1)
    return run_file


def _lowered(path: Path, table: dict[str, Any]) -> dict[str, Any]:
    lowered: dict[str, Any] = {}
    for key, value in table.items():
        plain = key.strip().lower().replace("-", "_")
        if plain in lowered:
            raise UserError(f"{path}: {key!r} is set twice, in different spellings.", "Remove one.")
        lowered[plain] = value
    return lowered


def _section(path: Path, section: str, table: dict[str, Any]) -> dict[str, Any]:
    values = {}
    for key, value in _lowered(path, table).items():
        if key not in _KEYS[section]:
            raise UserError(f"{path}: [{section}] has no key {key!r}.", _suggestion(key, section))
        if key in _LIST_KEYS and isinstance(value, str):
            value = [value]
        elif key in ("preset", "token_type") and isinstance(value, str):
            value = value.strip().lower()
        elif isinstance(value, float) and math.isfinite(value) and value.is_integer():
            value = int(value)  # so that rounds = 1e4 works
        try:
            values[key] = msgspec.convert(value, _KEYS[section][key])
        except msgspec.ValidationError as error:
            quoted = isinstance(value, str) and "got `str`" in str(error)
            raise UserError(
                f"{path}: [{section}] {key} = {value!r:.60} is not valid: {_plainly(error)}.",
                "Write a number, true or false without quotes." if quoted else "Correct it, or leave it out.",
            ) from None
    return values


def _plainly(error: msgspec.ValidationError) -> str:
    text = str(error).replace(" | null", "").replace("`", "").replace("- at $.", "for ")
    for jargon, word in {
        "int": "a whole number",
        "float": "a number",
        "str": "text",
        "bool": "true or false",
    }.items():
        text = re.sub(rf"\b{jargon}\b", word, text)
    return text[0].lower() + text[1:]


def _suggestion(key: str, section: str | None) -> str:
    for other, keys in _KEYS.items():
        if key in keys:
            return f"Put it under [{other}]."
    choices = list(_KEYS[section] if section else _KEYS)
    close = difflib.get_close_matches({"learning_rate": "lr"}.get(key, key), choices, n=1)
    if close:
        return f"Did you mean {close[0] if section else f'[{close[0]}]'}?"
    return f"Use one of: {', '.join(choices)}."


def _check_model(run_file: RunFile, keys: set[str]) -> None:
    model = run_file.model
    if len(keys & {"preset", "name", "task"}) != 1:
        raise run_file.error(
            "[model] needs exactly one of preset, name and task.", 'For a first run, use preset = "tiny".'
        )
    if model.preset is not None and model.preset not in PRESET_NAMES:
        close = difflib.get_close_matches(model.preset, PRESET_NAMES, n=1)
        raise run_file.error(
            f"there is no preset {model.preset!r}.",
            f"Did you mean {close[0]}?" if close else f"Use one of: {', '.join(PRESET_NAMES)}.",
        )
    if model.preset:
        kind = "a Llama preset" if model.preset in PRESETS else "a UNet preset"
    else:
        kind = "a Hugging Face model" if model.name else "your own task"
    for key in sorted(keys - _MODEL_KEYS[kind]):
        raise run_file.error(f"[model] {key} does not apply to {kind}.", "Remove it.")
    if model.lora_rank is None and keys & {"lora_alpha", "lora_targets"}:
        raise run_file.error("[model] has LoRA settings but no lora_rank.", "Add lora_rank = 16.")
    if model.lora_rank and model.from_scratch:
        raise run_file.error("LoRA adapts trained weights, and from_scratch has none.", "Remove one of them.")


def _check_data(run_file: RunFile) -> None:
    data = run_file.data
    if bool(data.path) + bool(data.dataset) + data.private > 1:
        raise run_file.error(
            "[data] takes only one of path, dataset and private = true.", "Remove the others."
        )
    if not data.dataset and (data.subset or data.split != "train"):
        raise run_file.error("[data] subset and split apply only to a dataset.", "Remove them.")
    if run_file.model.task and (data.path or data.dataset or data.held_out):
        raise run_file.error(
            "your own task finds its own data, so [data] cannot name any.",
            "Use private = true, and each peer's --data is handed to the task.",
        )
    if run_file.model.preset in UNET_PRESETS and not (data.path or data.private):
        raise run_file.error(
            "a UNet needs images.", "Set [data] path (init's --data) to a folder of pictures."
        )
    try:
        "".encode(data.encoding or "utf-8").decode(data.encoding or "utf-8")
    except (LookupError, ValueError):
        raise run_file.error(
            f"[data] encoding {data.encoding!r} is not known.", 'Use a name such as "cp1252" or "shift_jis".'
        ) from None


def write_run_file(
    path: Path | str,
    *,
    preset: str | None = None,
    model: str | None = None,
    data: Path | str | None = None,
    rounds: int | None = None,
    task: str | None = None,
    dataset: str | None = None,
    private: bool = False,
) -> None:
    """Writes a commented run file. `model` and `data` are relative to the working directory."""
    path = Path(path)
    if (preset is not None) + (model is not None) + (task is not None) > 1:
        raise UserError("A run trains one model.", "Give only one of --preset, --model and --task.")
    if data is not None and not Path(data).exists():
        raise UserError(f"There is no file or folder {data}.", "Check the path given to --data.")
    if model is not None:
        model_lines = [
            f"name = {_quoted(_seen_from(path, model))}  # a Hugging Face name, or a folder",
            "# lora_rank = 16  # train small adapters only",
        ]
    elif task is not None:
        model_lines = [f"task = {_quoted(task)}  # an entry point that every peer has installed"]
    else:
        model_lines = [f"preset = {_quoted(preset or 'tiny')}  # {', '.join(PRESET_NAMES)}"]
    data_lines = []
    if data is not None:
        data_lines.append(f"path = {_quoted(_seen_from(path, data))}  # every peer can read this data")
    if dataset is not None:
        data_lines.append(f"dataset = {_quoted(_seen_from(path, dataset))}  # a Hugging Face data set")
    if private:
        data_lines.append("private = true  # each peer joins with its own --data, which stays on its machine")
    if not data_lines and task is None:
        data_lines.append('# path = "corpus"  # a file or folder; without it, Python\'s standard library')
    lines = [
        f"# Start this run with: distro-bootstrap host {json.dumps(path.name)[1:-1]}",
        "# Paths are relative to this file. docs/run-file.md lists every key.",
        f"version = {RUN_FILE_VERSION}",
        "\n[run]",
        f"name = {_quoted(path.stem[:MAX_NAME_CHARS])}",
        f"rounds = {DEFAULT_ROUNDS if rounds is None else rounds}  # one optimizer step each",
        "\n[model]",
        *model_lines,
        "\n[data]",
        *data_lines,
        "\n[optimizer]  # the defaults suit the model",
        "# compression = 1000  # gradient bytes / update bytes",
        "# lr = 0.002",
        "\n[swarm]  # the defaults follow from the model's size",
        "# round_seconds = 10  # the longest a peer trains for one update",
        "# min_peers = 2  # the first round waits for this many",
    ]
    text = "\n".join(lines) + "\n"
    _parse(path, text)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise UserError(f"{path} already exists.", "Edit it, or choose another name.") from None
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.", "Choose another place.") from None


def _seen_from(run_file: Path, target: Path | str) -> str:
    """A local path as the run file should spell it; a hub name as it is."""
    if not Path(target).exists() or Path(target).is_absolute():
        return str(target)
    return Path(os.path.relpath(Path(target).resolve(), run_file.parent.resolve())).as_posix()


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
