"""The flags that turn a node's dashboard and its other logs on."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..node.node import Node, Watcher
    from ..protocol.address import Endpoint

LOOPBACK = "127.0.0.1"
DASHBOARD_PORT = 8337


def _source(text: str) -> str:
    from ..train.installation import as_source

    if source := as_source(text.strip()):
        return source
    raise argparse.ArgumentTypeError(
        "give a public URL with no ?query, such as git+https://HOST/PATH@COMMIT or that of a wheel"
    )


def add_watching(parser: argparse.ArgumentParser, role: str) -> None:
    parser.add_argument(
        "--dashboard",
        metavar="HOST:PORT",
        nargs="?",
        const="on",
        default="on" if role == "bootstrap" else "off",
        help=f"serve the web dashboard there; also on ({LOOPBACK}:{DASHBOARD_PORT}, or a free port) "
        "or off (default: %(default)s)",
    )
    parser.add_argument(
        "--install-from",
        type=_source,
        metavar="URL",
        help="the source in the dashboard's install line (default: where this copy came from)",
    )
    parser.add_argument("--tensorboard", type=Path, metavar="DIR", help="write TensorBoard logs there")
    parser.add_argument("--wandb", metavar="[ENTITY/]PROJECT", help="log to that Weights & Biases project")


def _endpoints(text: str) -> "list[Endpoint]":
    from ..protocol.address import Endpoint, parse_endpoint
    from ..transport.listen import claim_port

    text = text.strip().lower().removeprefix("http://").removesuffix("/")
    if text in ("off", "no", "false"):
        return []
    if text in ("on", "yes", "true"):
        return [Endpoint(LOOPBACK, DASHBOARD_PORT), Endpoint(LOOPBACK, 0)]
    if (port := text.removeprefix(":")).isdecimal():  # only a host that is spelt out makes it public
        text = f"{LOOPBACK}:{port}"
    endpoint = parse_endpoint(text, "--dashboard")
    claim_port(endpoint, "--dashboard")
    return [endpoint]


def watch_from(args: argparse.Namespace) -> "Callable[[Node], Watcher] | None":
    """Checks the flags, and starts nothing."""
    endpoints, folder = _endpoints(args.dashboard), args.tensorboard and args.tensorboard.expanduser()
    if not (endpoints or folder or args.wandb):
        return None
    from ..dashboard.tensorboard import check_tensorboard
    from ..node.watcher import ObservingWatcher
    from ..train.requirements import require

    if folder:
        check_tensorboard(folder)
    if args.wandb:
        require("wandb", "--wandb")
    return partial(ObservingWatcher, endpoints, folder, args.wandb, args.install_from)
