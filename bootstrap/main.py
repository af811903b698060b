"""The `distro-bootstrap` command."""

import sys
from collections.abc import Sequence

from distro_swarm.console.program import run_program

from . import change, govern, host, init, plan, preview

EXAMPLES = """\
  distro-bootstrap init run.toml --preset small --data my-texts
  distro-bootstrap preview run.toml
  distro-bootstrap host run.toml
  distro-bootstrap invite attic
  distro-bootstrap set optimizer.lr=0.001
  distro-bootstrap host --join /ip4/203.0.113.7/tcp/31337/p2p/12D3KooW...
"""


def main(argv: Sequence[str] | None = None) -> int:
    return run_program(
        "distro-bootstrap",
        "Start a run, and be its entry point.",
        EXAMPLES,
        (plan, init, preview, host, govern, change),
        argv,
    )


if __name__ == "__main__":
    sys.exit(main())
