"""The diagnostic log: what a node decided and why, in a file of bounded size in its home."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path

from .. import __version__
from ..protocol.errors import UserError
from ..protocol.text import printable

LOG_FILE = "diagnostic.log"  # the one before it ends in .1
FILE_BYTES = 2_000_000
LINE_CHARS = 1_000
TRACEBACK_LINES = 100

_log = logging.getLogger(__name__)


class _LogFile(RotatingFileHandler):
    def format(self, record: logging.LogRecord) -> str:
        """Only a record starts a line, so a stranger's text cannot pass for one."""
        formatter = logging.Formatter()
        at = formatter.formatTime(record, "%Y-%m-%dT%H:%M:%S%z")
        lines = [f"{at} {record.levelname} {record.name}: {record.getMessage()}"]
        if record.exc_info:
            lines += formatter.formatException(record.exc_info).split("\n")[-TRACEBACK_LINES:]
        return "\n    ".join(printable(line[:LINE_CHARS])[:LINE_CHARS] for line in lines)

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk must not fill the terminal. The node's own writes report it."""


@contextmanager
def diagnostic_log(home: Path, level: str) -> Iterator[None]:
    """Call it while holding the home's lock. Only the warnings about data also go to standard error."""
    package, data = logging.getLogger("distro_swarm"), logging.getLogger("distro_swarm.train")
    file = _LogFile(home / LOG_FILE, maxBytes=FILE_BYTES, backupCount=1, encoding="utf-8", delay=True)
    terminal = logging.lastResort or logging.NullHandler()
    package.setLevel(level.upper())
    package.propagate = False  # or a library that configures the root logger would print every record
    package.addHandler(file)
    data.addHandler(terminal)
    _log.info("Started distro-swarm %s", __version__)
    try:
        yield
        _log.info("Stopped")
    except UserError as error:
        _log.error("Stopped: %s", error.cause)
        raise
    except Exception:
        _log.exception("Stopped by an error")
        raise
    finally:
        data.removeHandler(terminal)
        package.removeHandler(file)
        package.propagate = True
        package.setLevel(logging.NOTSET)
        with suppress(OSError):
            file.close()
