"""Lets the harness start a Python script as it starts a command: SCRIPT [NAME=VALUE ...].

With ADAMW=1 the script trains alone. With HOLD=FILE it waits in round 40 until that file exists.
"""

import os
import sys
from pathlib import Path
from runpy import run_path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import distro_swarm
from tests.harness import until


def _hold(optimizer, *_):
    until(lambda: optimizer.round < 40 or Path(os.environ["HOLD"]).exists(), "the file that lets it go on")


def main(arguments):
    os.environ.update(setting.split("=", 1) for setting in arguments[1:])
    torch.set_num_threads(1)
    if os.environ.get("HOLD"):
        register_optimizer_step_post_hook(_hold)
    if os.environ.get("ADAMW"):
        distro_swarm.join_swarm = lambda *_, **__: None
        distro_swarm.SwarmOptimizer = lambda parameters, lr, **_: torch.optim.AdamW(parameters, lr)
    sys.path.insert(0, str(Path(arguments[0]).parent))
    run_path(arguments[0], run_name="__main__")
