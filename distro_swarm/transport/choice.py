"""Chooses a transport. A process can import only one: their protobuf definitions clash."""

import sys
import warnings
from importlib.util import find_spec
from pathlib import Path

from ..protocol.errors import UserError
from ..protocol.identity import Identity
from ..train.installation import extra_command
from .interface import Transport
from .listen import Placement


def chosen_transport(name: str | None = None) -> str:
    name = name or ("hivemind" if find_spec("hivemind") and "libp2p" not in sys.modules else "libp2p")
    if not find_spec(name):
        reinstall = "Reinstall distro-swarm; on Windows, pass --transport libp2p."
        remedy = reinstall if name == "hivemind" else f"Run: {extra_command('libp2p')}"
        raise UserError(f"The {name} transport is not installed.", remedy)
    return name


def open_transport(
    name: str | None, identity: Identity, identity_path: Path, placement: Placement
) -> Transport:
    if chosen_transport(name) == "libp2p":
        from .libp2p_transport import Libp2pTransport

        return Libp2pTransport(identity, placement)
    warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")  # hivemind uses it
    from .hivemind_transport import HivemindTransport

    return HivemindTransport(identity, identity_path, placement)
