"""Labelled progress bars."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn

from ..protocol.text import printable


class Bars:
    def __init__(self, console: Console) -> None:
        columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn())
        self.view = Progress(
            *columns, TimeRemainingColumn(), console=console, transient=True, disable=not console.is_terminal
        )
        self._tasks: dict[str, TaskID] = {}

    def show(self, label: str, done: int, total: int | None, *, key: str | None = None) -> None:
        """A bar without a `key` goes when it is full."""
        if (key or label) not in self._tasks:
            self._tasks[key or label] = self.view.add_task("", total=total, completed=done)
        self.view.update(self._tasks[key or label], description=printable(label), completed=done, total=total)
        if done == total and key is None:
            self.view.remove_task(self._tasks.pop(label))


@contextmanager
def showing_progress() -> Iterator[Callable[[str, int, int | None], None]]:
    """On standard error, for commands that print one result."""
    bars = Bars(Console(stderr=True))
    with nullcontext() if bars.view.disable else bars.view:
        yield bars.show
