"""Train one model together over home internet, with no coordinator.

The public names load on first use, so that importing the package does not import torch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

_PUBLIC = {
    "DisTrO": "distro_swarm.optim",
    "SwarmOptimizer": "distro_swarm.node.swarm_optimizer",
    "Task": "distro_swarm.train.tasks.plugin",
    "UserError": "distro_swarm.protocol.errors",
    "join_swarm": "distro_swarm.node.frameworks",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_PUBLIC[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
