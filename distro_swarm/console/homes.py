"""A user's runs. Without --home each has a folder of its own, and all share one identity."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..protocol.errors import FormatError, UserError
from ..protocol.manifest import Manifest
from ..store.files import make_folder, write_atomically

SHORT_ID = 8


class Held(NamedTuple):
    folder: Path
    manifest: Manifest

    @property
    def short_id(self) -> str:
        return self.manifest.id.hex()[:SHORT_ID]

    @property
    def is_running(self) -> bool:
        from ..store.home import has_node

        return has_node(self.folder)

    def is_named(self, name: str) -> bool:
        name = name.strip().casefold()
        return name == self.manifest.name.casefold() or (
            len(name) > 3 and self.manifest.id.hex().startswith(name)
        )


def default_home(role: str) -> Path:
    return Path("~/.distro-swarm") / role


def held_runs(first: Path) -> list[Held]:
    """In the default home `first`, and in the folders beside it."""
    first, held = first.expanduser(), []
    for folder in (first, *sorted(first.parent.glob(f"{first.name}-{'[0-9a-f]' * SHORT_ID}"))):
        with suppress(OSError, FormatError):  # opening that home says what is wrong with it
            held.append(Held(folder, Manifest.decode((folder / "manifest.bin").read_bytes())))
    return held


def _listed(held: list[Held]) -> str:
    return ", ".join(f"{one.manifest.name} ({one.short_id})" for one in held)


def named(held: list[Held], name: str) -> Held:
    found = [one for one in held if one.is_named(name)]
    if not found:
        raise UserError(f"You have no run {name!r:.70}.", f"You have: {_listed(held) or 'none'}.")
    if len(found) > 1:
        places = " and ".join(f"{one.folder} ({one.short_id})" for one in found)
        raise UserError(f"{name!r} could mean the runs in {places}.", "Give its id, or its folder as --home.")
    return found[0]


def chosen_home(first: Path, name: str | None) -> Path:
    """The named run's, or the only one's, or that of the only one with a node running."""
    held = held_runs(first)
    if name:
        return named(held, name).folder
    if len(held) > 1 and len(running := [one for one in held if one.is_running]) == 1:
        held = running
    if len(held) > 1:
        raise UserError(f"You have several runs: {_listed(held)}.", "Choose one with --run NAME.")
    return held[0].folder if held else first


def with_identity_of(first: Path, folder: Path) -> Path:
    identity = first.expanduser() / "identity.key"
    if identity.exists() and not (folder / identity.name).exists():
        make_folder(folder, 0o700)
        write_atomically(folder / identity.name, identity.read_bytes(), mode=0o600)
    return folder


def _new_home(first: Path, mark: bytes) -> Path:
    first = first.expanduser()
    if not (first / "manifest.bin").exists():
        return first
    return with_identity_of(first, first.with_name(f"{first.name}-{mark.hex()[:SHORT_ID]}"))


def home_of_run(first: Path, run: bytes) -> Path:
    return next((one.folder for one in held_runs(first) if one.manifest.id == run), None) or _new_home(
        first, run
    )


def home_to_found(first: Path, name: str, fingerprint: bytes) -> Path:
    """By the run's name, so that an edit to a run file never starts a second run unnoticed."""
    same = (one.folder for one in held_runs(first) if one.manifest.name == name)
    return next(same, None) or _new_home(first, fingerprint)


def delete(held: Held, *, with_run_key: bool) -> None:
    """The identity stays, since the user's next run takes it from there."""
    from ..store.home import locked

    if (held.folder / "run.key").exists() and not with_run_key:
        raise UserError(
            f"{held.folder} holds the only key that can steer {held.manifest.name}.",
            "Add --force to delete it all the same.",
        )
    is_first = "-" not in held.folder.name
    with locked(held.folder):
        # The manifest goes last, so that a deletion that is cut short can be given again.
        for path in sorted(held.folder.iterdir(), key=lambda path: path.name == "manifest.bin"):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name not in ("lock", "identity.key"):
                path.unlink()
    if not is_first:
        shutil.rmtree(held.folder)
