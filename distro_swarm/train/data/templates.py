"""Renders a chat template, which is a stranger's program, in a process with limits on time and memory.

That process runs this file alone, and uses the Jinja sandbox that transformers keeps for templates.
"""

import json
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

MOST_SECONDS = 10.0
MOST_BYTES = 512 * 2**20
MOST_ADDED_CHARS = 2**20
START_SECONDS = 300.0


class TemplateFailure(Exception):
    pass


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with suppress(OSError):
        process.communicate()


class Renderer:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def render(
        self,
        template: str,
        messages: Sequence[Mapping[str, Any]],
        invite_reply: bool,
        names: Mapping[str, Any],
    ) -> str:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                pipe, command = subprocess.PIPE, [sys.executable, "-P", __file__]
                self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
                weakref.finalize(self, _end, self._process)
                self._exchange(self._process, ["", [], False, {}], START_SECONDS)
            return self._exchange(self._process, [template, messages, invite_reply, names], MOST_SECONDS)

    @staticmethod
    def _exchange(process: "subprocess.Popen[bytes]", request: object, seconds: float) -> str:
        assert process.stdin and process.stdout
        timer, line = threading.Timer(seconds, process.kill), b""
        timer.start()
        try:
            with suppress(OSError):
                process.stdin.write(json.dumps(request, default=str).encode() + b"\n")
                process.stdin.flush()
                line = process.stdout.readline()
        finally:
            timer.cancel()
            if not line.endswith(b"\n"):
                _end(process)
        if not line.endswith(b"\n"):
            raise TemplateFailure(f"it crashed, or took over {seconds:.0f} s")
        is_text, text = json.loads(line)
        if not is_text:
            raise TemplateFailure(text)
        return str(text)


def _limit_memory() -> None:
    if sys.platform == "linux":  # elsewhere only the time limit holds
        import resource

        import psutil

        with suppress(ValueError):  # a lower limit is in force
            resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MOST_BYTES,) * 2)


def _serve() -> None:
    from transformers.utils.chat_template_utils import render_jinja_template

    _limit_memory()
    for line in sys.stdin.buffer:
        template, messages, invite_reply, names = json.loads(line)
        try:
            (text,), _ = render_jinja_template(
                [messages], chat_template=template, add_generation_prompt=invite_reply, **names
            )
            is_modest = len(text) <= 8 * len(line) + MOST_ADDED_CHARS
            reply = [True, text] if is_modest else [False, "its output is too long"]
        except MemoryError:
            reply = [False, "it takes too much memory"]
        except Exception as error:
            reply = [False, f"{error!s:.300}"]
        print(json.dumps(reply), flush=True)


RENDERER = Renderer()

if __name__ == "__main__":
    _serve()
