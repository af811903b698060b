"""A node's long work in a process of its own, so that its links never wait and its memory comes back."""

import asyncio
import json
import logging
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from importlib import import_module
from typing import Any

from ..protocol.errors import UserError

_log = logging.getLogger(__name__)


async def in_a_process(function: Callable[..., Any], *arguments: object) -> Any:
    """The arguments and the result are JSON. Raises `UserError` if it fails."""
    pipe = asyncio.subprocess.PIPE
    words = (__name__, function.__module__, function.__name__, json.dumps(arguments))
    # With -P, no file in the working directory can stand in for a library.
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", *words, stdout=pipe, stderr=pipe
    )
    try:
        output, errors = await process.communicate()
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    if errors:
        _log.log(
            logging.ERROR if process.returncode else logging.DEBUG,
            "%s",
            errors[-4_000:].decode(errors="replace"),
        )
    if process.returncode:
        raise UserError(f"Its process ended with status {process.returncode}.", "See diagnostic.log.")
    result, error = json.loads(output)
    if error:
        raise UserError(*error)
    return result


def _main(module: str, name: str, arguments: str) -> None:
    answer: tuple[object, object]
    with redirect_stdout(sys.stderr):
        try:
            answer = getattr(import_module(module), name)(*json.loads(arguments)), None
        except UserError as error:
            answer = None, (error.cause, error.remedy)
    print(json.dumps(answer))


if __name__ == "__main__":
    _main(*sys.argv[1:])
