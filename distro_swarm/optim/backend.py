"""Chooses between the plain and the compiled implementation."""

from importlib import import_module
from types import ModuleType

import torch

from . import plain
from .layout import Layout

# Below this a plain step takes a few milliseconds, and loading or compiling kernels would not pay.
COMPILE_FROM_PARAMETERS = 2_000_000


def backend_for(layout: Layout, device: torch.device) -> ModuleType:
    if device.type == "cpu" and layout.parameters >= COMPILE_FROM_PARAMETERS:
        return import_module(".fast", __package__)
    return plain
