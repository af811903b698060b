"""Turns a tight loop's progress calls into a few reports a second."""

import time
from collections.abc import Callable

from ...protocol.reports import Progress

PROGRESS_SECONDS = 0.2


def paced(report: Callable[[Progress], None]) -> Callable[[str, int, int | None], None]:
    due: dict[str, float] = {}
    was_done: dict[str, bool] = {}  # a reader says so again at each read that finds the end

    def progress(label: str, done: int, total: int | None) -> None:
        now, is_done = time.monotonic(), done == total
        is_news = not was_done.get(label) if is_done else now >= due.get(label, now)
        was_done[label] = is_done
        if is_news:
            due[label] = now + PROGRESS_SECONDS
            report(Progress(label, done, total))

    return progress
