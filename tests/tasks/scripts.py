"""Lets the harness start a Python script as it starts a command: SCRIPT [NAME=VALUE ...]."""

import os
from runpy import run_path

import torch


def main(arguments):
    os.environ.update(setting.split("=", 1) for setting in arguments[1:])
    torch.set_num_threads(1)
    run_path(arguments[0], run_name="__main__")
