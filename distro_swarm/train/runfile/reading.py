"""From a run file's bytes to its settings, or to a message that names the mistake."""

import difflib
import math
import re
import shlex
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import msgspec

from ...protocol.data import SOURCE_NAME
from ...protocol.errors import UserError
from ...protocol.limits import KIB, MAX_SOURCES
from ...protocol.manifest import Rules
from ...protocol.written import decoded, with_plain_keys
from ..spec import EvaluationSpec
from .conflicts import check_data, check_model, check_source
from .settings import (
    RUN_FILE_VERSION,
    DataSection,
    ModelSection,
    OptimizerSection,
    RunFile,
    RunSection,
    SourceSection,
    plainly,
)

MAX_RUN_FILE_BYTES = 256 * KIB


def _types(section: type[msgspec.Struct]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(section)}


_DERIVED = ("rounds", "by_work", "receipt_tokens")
_KEYS = {
    "run": _types(RunSection),
    "model": _types(ModelSection),
    "data": _types(DataSection),
    "optimizer": _types(OptimizerSection),
    "swarm": {key: kind for key, kind in _types(Rules).items() if key not in _DERIVED}
    | {"admission": Literal["open", "work", "invite"], "receipts": bool},
    "evaluation": _types(EvaluationSpec),
}
_READING_KEYS = {"column", "prompt_column", "encoding", "token_type", "stream", "part_tokens"}
_LIST_KEYS = {
    "path",
    "held_out",
    "freeze",
    "lora_targets",
    "url",
    "tasks",
    "prompts",
}  # one string stands for a list of one


def load_run_file(path: Path | str) -> RunFile:
    path = Path(path)
    return parse_run_file(path, _read(path))


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_RUN_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(
            f"Cannot read the run file {path}: {error.strerror}.",
            f"Make one with: distro-bootstrap init {shlex.quote(str(path))}",
        ) from None
    if len(raw) > MAX_RUN_FILE_BYTES:
        raise UserError(
            f"{path} is over {MAX_RUN_FILE_BYTES // KIB} KiB, too large for a run file.",
            "Pass the TOML file that `distro-bootstrap init` wrote.",
        )
    return decoded(path, raw)


def parse_run_file(path: Path, text: str) -> RunFile:
    try:
        document = with_plain_keys(path, tomllib.loads(text))
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is not valid TOML: {error}.",
            "Write each setting as key = value, with text in straight quotes ('...' around a Windows path).",
        ) from None
    version = document.pop("version", RUN_FILE_VERSION)
    if str(version).strip().removesuffix(".0") not in map(str, range(1, RUN_FILE_VERSION + 1)):
        raise UserError(
            f"{path} has version {version!r:.20}, and this release reads up to version {RUN_FILE_VERSION}.",
            "Upgrade distro-swarm, or write a new file with `distro-bootstrap init`.",
        )
    for name, table in document.items():
        if name not in _KEYS or not isinstance(table, dict):
            raise UserError(f"{path}: {name!r} is not a section.", _suggestion(name, None))
    sources = _take_sources(path, document.get("data", {}))
    found = {name: _section(path, name, document.get(name, {})) for name in _KEYS}
    run_file = RunFile(
        path,
        RunSection(**found["run"]),
        ModelSection(**found["model"]),
        DataSection(**found["data"]),
        OptimizerSection(**found["optimizer"]),
        found["swarm"],
        sources,
        EvaluationSpec(**found["evaluation"]) if found["evaluation"] else None,
    )
    check_model(run_file, set(found["model"]))
    check_data(run_file)
    run_file.rules(getattr(run_file.shape, "parameters", 1), 1)
    return run_file


def _take_sources(path: Path, data: dict[str, Any]) -> dict[str, SourceSection]:
    """A source takes the `[data]` section's way of reading, unless it has its own."""
    tables = {name: data.pop(name) for name, table in list(data.items()) if isinstance(table, dict)}
    shared = {key: value for key, value in _section(path, "data", data).items() if key in _READING_KEYS}
    if len(tables) > MAX_SOURCES:
        raise UserError(f"{path} has over {MAX_SOURCES} sources of data.", "Give one source several paths.")
    sources: dict[str, SourceSection] = {}
    for name, table in tables.items():
        check_source_name(name, sources)
        values = shared | _section(path, "data", table, f"data.{name}")
        if values.pop("private", False):
            raise UserError(
                f"{path}: [data.{name}] cannot be private.", "A run's data is all private, or none."
            )
        sources[name] = SourceSection(**values)
    return sources


def source_section(keys: dict[str, Any]) -> SourceSection:
    """From the flags of `add-data`."""
    section = SourceSection(**_section(Path("add-data"), "data", keys))
    if not (section.path or section.dataset or section.url):
        raise UserError("No data was named.", "Give a PATH, or --dataset NAME.")
    check_source(section, "The data", UserError)
    return section


def check_source_name(name: str, taken: Iterable[str]) -> None:
    if not re.match(SOURCE_NAME, name):
        raise UserError(
            f"{name!r:.60} cannot name a source.", "Use up to 32 letters, digits, dots and dashes."
        )
    if name.casefold() in map(str.casefold, taken):
        raise UserError(f"The run has a source named {name} already.", "Choose another name.")


def _section(path: Path, section: str, table: dict[str, Any], title: str = "") -> dict[str, Any]:
    values, title = {}, title or section
    for key, value in with_plain_keys(path, table).items():
        if key not in _KEYS[section]:
            raise UserError(f"{path}: [{title}] has no key {key!r}.", _suggestion(key, section))
        if key in _LIST_KEYS and isinstance(value, str):
            value = [value]
        elif key in ("preset", "token_type", "admission") and isinstance(value, str):
            value = value.strip().lower()
        elif isinstance(value, float) and math.isfinite(value) and value.is_integer():
            value = int(value)  # so that rounds = 1e4 works
        try:
            values[key] = msgspec.convert(value, _KEYS[section][key])
        except msgspec.ValidationError as error:
            quoted = isinstance(value, str) and "got `str`" in str(error)
            raise UserError(
                f"{path}: [{title}] {key} = {value!r:.60} is not valid: {plainly(error)}.",
                "Write a number, true or false without quotes." if quoted else "Correct it, or leave it out.",
            ) from None
    return values


def _suggestion(key: str, section: str | None) -> str:
    for other, keys in _KEYS.items():
        if key in keys:
            return f"Put it under [{other}]."
    choices = list(_KEYS[section] if section else _KEYS)
    close = difflib.get_close_matches({"learning_rate": "lr"}.get(key, key), choices, n=1)
    if close:
        return f"Did you mean {close[0] if section else f'[{close[0]}]'}?"
    return f"Use one of: {', '.join(choices)}."
