"""What the Windows service runs: `windowless LOG [NAME=VALUE ...] -- ARGUMENTS`, under pythonw.

Task Scheduler cannot set variables or keep a program's output, nor restart one that exits with an error.
"""

import os
import sys
import time
import traceback
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from distro_swarm.console.services import RESTART_SECONDS

from .main import main


def keep_running(words: list[str]) -> None:
    split = words.index("--")
    log, *settings = words[:split]
    os.environ.update(setting.partition("=")[::2] for setting in settings)
    with Path(log).open("a", 1, "utf-8") as output, redirect_stdout(output), redirect_stderr(output):
        while True:
            try:
                if main(words[split + 1 :]) == 0:
                    return
            except Exception:
                traceback.print_exc()
            time.sleep(RESTART_SECONDS)


if __name__ == "__main__":
    keep_running(sys.argv[1:])
