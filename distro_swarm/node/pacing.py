"""Turns a tight loop's progress calls into a few reports a second."""

import time
from collections.abc import Callable

from ..protocol.reports import Progress

PROGRESS_SECONDS = 0.2


def paced(report: Callable[[Progress], None]) -> Callable[[str, int, int | None], None]:
    due: dict[str, float] = {}

    def progress(label: str, done: int, total: int | None) -> None:
        now = time.monotonic()
        if done == total or now >= due.get(label, now):
            due[label] = now + PROGRESS_SECONDS
            report(Progress(label, done, total))

    return progress
