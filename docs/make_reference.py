"""Writes command-reference.md from the commands' own --help. `make docs` runs it."""

import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

from distro_bootstrap.main import main as bootstrap_main
from distro_peer.main import main as peer_main

PAGE = Path(__file__).with_name("command-reference.md")
INTRODUCTION = """\
# Command reference

This page is each command's `--help`, and `make docs` writes it. [Commands](commands.md) says how to
write values, and what `--json` prints. The flags of `join` and `host` can also be
[settings](volunteering.md#settings).
"""


def help_of(main: Callable[[list[str]], int], words: list[str]) -> str:
    plain = {"COLUMNS": "110", "NO_COLOR": "1", "XDG_CONFIG_HOME": ""}
    with patch.dict(os.environ, plain), redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):
        main([*words, "--help"])
    return printed.getvalue()


def sections(program: str, main: Callable[[list[str]], int]) -> Iterator[str]:
    yield f"## {program}\n\n```text\n{(overview := help_of(main, []))}```\n"
    for command in re.findall(r"(?m)^    (\w[\w-]*)", overview):
        yield f"### {program} {command}\n\n```text\n{help_of(main, [command])}```\n"


def reference() -> str:
    return "\n".join(
        [INTRODUCTION, *sections("distro-peer", peer_main), *sections("distro-bootstrap", bootstrap_main)]
    )


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
