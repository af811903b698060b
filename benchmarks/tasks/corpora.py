"""Data that every machine has, made from Python's standard library."""

import ast
import json
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

from distro_swarm.train.stdlib_text import stdlib_files

LIBRARY = Path(sysconfig.get_path("stdlib"))


def prose() -> str:
    """The language reference, as `help()` shows it. Topics overlap, so each paragraph is taken once."""
    return "\n\n".join(dict.fromkeys(part for text in topics.values() for part in text.split("\n\n")))


def three_kinds_of_text() -> dict[str, str]:
    def joined(pattern: str) -> str:
        return "".join(path.read_text(encoding="utf-8") for path in sorted(LIBRARY.glob(pattern)))

    return {"code": joined("asyncio/*.py"), "prose": prose(), "tables": joined("encodings/iso8859*.py")}


def write_private_sets(folder: Path, size: int = 150_000) -> list[Path]:
    """One file for each of three peers, and a tenth as much again of each kind in `held_out`."""
    (folder / "held_out").mkdir()
    paths = []
    for kind, text in three_kinds_of_text().items():
        (folder / "held_out" / f"{kind}.txt").write_text(text[size : size + size // 10], encoding="utf-8")
        paths.append(folder / f"{kind}.txt")
        paths[-1].write_text(text[:size], encoding="utf-8")
    return paths


def _docstrings() -> Iterator[tuple[str, str]]:
    for path in stdlib_files():
        module = ".".join(path.relative_to(LIBRARY).with_suffix("").parts).removesuffix(".__init__")
        if module.startswith(("lib2to3", "idlelib", "turtledemo")):
            continue
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
                summary = " ".join((ast.get_docstring(node) or "").partition("\n\n")[0].split())
                if 30 < len(summary) < 300:
                    yield f"{module}.{node.name}", summary


def write_conversations(path: Path) -> None:
    """A question about each public function and class, answered by its docstring."""
    with path.open("w", encoding="utf-8") as file:
        for name, summary in _docstrings():
            turns = [("user", f"What does {name} do?"), ("assistant", summary)]
            print(
                json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}), file=file
            )
