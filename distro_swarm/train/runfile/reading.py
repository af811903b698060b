"""From a run file's bytes to its settings, or to a message that names the mistake."""

import difflib
import math
import shlex
import tomllib
from pathlib import Path
from typing import Any

import msgspec

from ...protocol.errors import UserError
from ...protocol.limits import KIB
from ...protocol.manifest import Rules
from ...protocol.written import decoded, with_plain_keys
from .conflicts import check_data, check_model
from .settings import (
    RUN_FILE_VERSION,
    DataSection,
    ModelSection,
    OptimizerSection,
    RunFile,
    RunSection,
    plainly,
)

MAX_RUN_FILE_BYTES = 256 * KIB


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
    found = {name: _section(path, name, document.get(name, {})) for name in _KEYS}
    run_file = RunFile(
        path,
        RunSection(**found["run"]),
        ModelSection(**found["model"]),
        DataSection(**found["data"]),
        OptimizerSection(**found["optimizer"]),
        found["swarm"],
    )
    check_model(run_file, set(found["model"]))
    check_data(run_file)
    run_file.rules(getattr(run_file.shape, "parameters", 1), 1)
    return run_file


def _section(path: Path, section: str, table: dict[str, Any]) -> dict[str, Any]:
    values = {}
    for key, value in with_plain_keys(path, table).items():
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
                f"{path}: [{section}] {key} = {value!r:.60} is not valid: {plainly(error)}.",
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
