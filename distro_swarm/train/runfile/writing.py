"""The short, commented run file that `distro-bootstrap init` writes."""

import json
import os
import re
import shlex
from pathlib import Path

from ...protocol.errors import UserError
from ...protocol.limits import MAX_NAME_CHARS
from ..presets import PRESET_NAMES
from .reading import parse_run_file
from .settings import DEFAULT_ROUNDS, RUN_FILE_VERSION


def _admission_lines(admission: str | None, *, is_settled: bool) -> list[str]:
    if admission:
        return [f'admission = "{admission}"  # open, work or invite']
    return ['# admission = "work"  # for a public run: strangers count once their work has been checked'] * (
        not is_settled
    )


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
    weights: Path | str | None = None,
    invite_only: bool = False,
    stages: int | None = None,
    admission: str | None = None,
    lora: int | None = None,
    epochs: float | None = None,
) -> None:
    """Writes a commented run file. The paths given are relative to the working directory."""
    path = Path(path)
    if (preset is not None) + (model is not None) + (task is not None) > 1:
        raise UserError("A run trains one model.", "Give only one of --preset, --model and --task.")
    if lora and model is None:
        raise UserError("LoRA adapts a model that is trained already.", "Name one with --model.")
    if epochs and (private or task):
        raise UserError("--epochs needs data whose size the host knows.", "Give --rounds in its place.")
    for flag, given in (("--data", data), ("--weights", weights)):
        if given is not None and not Path(given).exists():
            raise UserError(f"There is no file or folder {given}.", f"Check the path given to {flag}.")
    if model is not None:
        model_lines = [
            f"name = {_quoted(_seen_from(path, model))}  # a Hugging Face name, or a folder",
            f"{'' if lora else '# '}lora_rank = {lora or 16}  # train small adapters only",
            "# from_scratch = true  # take its architecture and tokenizer, but not its weights",
        ]
    elif task is not None:
        model_lines = [f"task = {_quoted(task)}  # an entry point that every peer has installed"]
    else:
        model_lines = [f"preset = {_quoted(preset or 'tiny')}  # {', '.join(PRESET_NAMES)}"]
    if weights is not None:
        model_lines.append(f"weights = {_quoted(_seen_from(path, weights))}  # start from an earlier run")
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
        f"# Start this run with: distro-bootstrap host {shlex.quote(_quoted(path.name)[1:-1])}",
        "# Paths are relative to this file. docs/run-file.md lists every key.",
        f"version = {RUN_FILE_VERSION}",
        "\n[run]",
        f"name = {_quoted(path.stem[:MAX_NAME_CHARS])}",
        f"epochs = {epochs:g}  # passes over the data"
        if epochs
        else f"rounds = {DEFAULT_ROUNDS if rounds is None else rounds}  # one optimizer step each",
        "\n[model]",
        *model_lines,
        "\n[data]",
        *data_lines,
        "\n[optimizer]  # the defaults suit the model",
        "# compression = 1000  # gradient bytes / update bytes",
        "# lr = 0.002",
        "\n[swarm]  # the defaults follow from the model's size",
        "# round_seconds = 10  # the longest a peer trains for one update",
        "# batch_tokens = 4_000_000  # the size of a step, however many peers there are",
        "# round_payloads = 32  # with more peers than this, updates shrink and the download stays the same",
        "# min_peers = 2  # the first round waits for this many",
        *["invite_only = true  # peers need a token from `distro-bootstrap invite`"] * invite_only,
        *_admission_lines(admission, is_settled=invite_only or private or bool(task or stages)),
        *[f"stages = {stages}  # a peer may hold only one, with `join --stage auto`"] * bool(stages),
    ]
    text = "\n".join(lines) + "\n"
    parse_run_file(path, text)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        if isinstance(error, FileExistsError) and path.exists():
            raise UserError(f"{path} already exists.", "Edit it, or choose another name.") from None
        raise UserError(f"Cannot write {path}: {error.strerror}.", "Choose another place.") from None


def _seen_from(run_file: Path, target: Path | str) -> str:
    """A local path as the run file should spell it; a hub name as it is."""
    if not Path(target).exists() or Path(target).is_absolute():
        return str(target)
    return Path(os.path.relpath(Path(target).resolve(), run_file.parent.resolve())).as_posix()


def _quoted(text: str) -> str:
    """A TOML string. JSON's escapes are TOML's, but for DEL."""
    if re.search("[\ud800-\udfff]", text):
        raise UserError(f"The name {text!r} is not valid Unicode.", "Rename it.")
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
