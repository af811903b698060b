"""Progress bars on standard error, for commands that print one result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def showing_progress() -> Iterator[Callable[[str, int, int | None], None]]:
    from rich.console import Console  # slow to import, and --help must be quick

    from .bars import Bars

    bars = Bars(Console(stderr=True))
    if bars.view.disable:
        yield lambda *_: None
    else:
        with bars.view:
            yield bars.show
