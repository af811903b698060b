"""A host's notes on where its streams come from, so that it can read on after a restart."""

from pathlib import Path

import msgspec

from ..protocol.errors import UserError
from ..store.files import make_folder, write_atomically
from .parts import Plan

PLAN_VERSION = 1


class _File(msgspec.Struct):
    version: int
    plan: Plan


def save_plan(folder: Path, plan: Plan) -> None:
    if plan.part_tokens:
        make_folder(folder)
        content = msgspec.json.encode(_File(PLAN_VERSION, plan), enc_hook=str)
        write_atomically(folder / f"{plan.name}.json", msgspec.json.format(content))


def load_plan(folder: Path, name: str) -> Plan:
    path = folder / f"{name}.json"
    try:
        file = msgspec.json.decode(path.read_bytes(), type=_File, dec_hook=lambda _, text: Path(text))
    except (OSError, msgspec.DecodeError) as error:
        raise UserError(
            f"Cannot read {path}, which says where the data {name} is: {error}.",
            "Restore it from a backup, or start the host with its run file.",
        ) from None
    if file.version != PLAN_VERSION:
        raise UserError(f"{path} is from another release.", "Upgrade distro-swarm.")
    return file.plan
