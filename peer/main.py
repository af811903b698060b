"""The `distro-peer` command."""

import sys
from collections.abc import Sequence

from distro_swarm.console.program import run_program

from . import demo, doctor, evaluate, export, generate, join, runs, service, status, verify

EXAMPLES = """\
  distro-peer demo                  a whole swarm on this machine
  distro-peer join /ip4/203.0.113.7/tcp/31337/p2p/12D3KooW...
  distro-peer doctor ADDR           can this machine take part?
  distro-peer service install ADDR  keep training in the background
  distro-peer export my-model       the newest weights, for transformers
"""


def main(argv: Sequence[str] | None = None) -> int:
    commands = (join, service, demo, status, runs, doctor, export, generate, evaluate, verify)
    return run_program("distro-peer", "Help to train a model, from home.", EXAMPLES, commands, argv)


if __name__ == "__main__":
    sys.exit(main())
