"""Builds models that have shapes but no weights."""

from importlib import import_module

import torch


def shapes_only() -> torch.device:
    """The meta device, for `with`. Model libraries import dynamo, which torch 2.6 cannot do inside it."""
    import_module("torch._dynamo")
    return torch.device("meta")
