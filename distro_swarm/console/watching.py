"""The flags that turn a node's dashboard on."""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..node.node import Watcher


def add_watching(parser: argparse.ArgumentParser, role: str) -> None:
    parser.add_argument("--dashboard", metavar="HOST:PORT", help="serve the dashboard there")


def watchers_from(args: argparse.Namespace) -> "list[Watcher]":
    return []
