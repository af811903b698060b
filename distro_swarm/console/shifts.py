"""When a peer may work: its hours, its pause file and its owner's command."""

import asyncio
import os
import signal
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from ..protocol.errors import UserError
from .units import Hours

COMMAND_EVERY_SECONDS = 30.0
COMMAND_SECONDS = 20.0
MACHINE_ZONE = Path("/etc/localtime")
_SHELL_CANNOT_RUN = (126, 127)


class Shifts:
    def __init__(self, hours: Hours | None, pause_file: Path, command: str | None) -> None:
        has_zone = sys.platform == "win32" or os.environ.get("TZ") or MACHINE_ZONE.exists()
        if hours and not (hours.zone or has_zone):
            raise UserError(
                "This machine or container has no time zone, so it is not clear when --hours are.",
                f'Name yours, as in --hours "{hours} Europe/Berlin", or set TZ.',
            )
        self._hours, self._pause_file, self._command = hours, pause_file, command
        self._verdict: str | None = None
        self._asked_at: float | None = None

    async def reason_to_pause(self) -> str | None:
        if self._pause_file.exists():
            return f"the file {self._pause_file} exists"
        if self._hours:
            now = datetime.now(UTC).astimezone(self._hours.zone)
            if not self._hours.include(now.time()):
                return f"this peer works only {self._hours}, and it is {now:%H:%M %Z}"
        if self._command and (
            self._asked_at is None or time.monotonic() - self._asked_at > COMMAND_EVERY_SECONDS
        ):
            self._verdict = await self._ask(self._command)
            self._asked_at = time.monotonic()
        return self._verdict

    async def _ask(self, command: str) -> str | None:
        quiet = asyncio.subprocess.DEVNULL
        process = await asyncio.create_subprocess_shell(
            command, stdin=quiet, stdout=quiet, start_new_session=True
        )
        try:
            status = await asyncio.wait_for(process.wait(), COMMAND_SECONDS)
        except TimeoutError:
            return f"the --train-if command took over {COMMAND_SECONDS:.0f} s"
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    if sys.platform == "win32":
                        process.kill()
                    else:
                        os.killpg(process.pid, signal.SIGKILL)
        if status in _SHELL_CANNOT_RUN and self._asked_at is None:
            raise UserError(
                f"The shell cannot run the --train-if command {command!r}.", "Check its path and mode."
            )
        return f"the --train-if command exited with {status}" if status else None
