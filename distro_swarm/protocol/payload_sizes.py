"""The sizes that a payload may have, for `round_payloads` and for a change of compression."""

from functools import cache

LEAST_BYTES = 16


@cache
def payload_sizes(whole: int) -> tuple[int, ...]:
    """Largest first. Each halving has four, so that little of a round's bytes goes unused."""
    sizes = {whole * eighths >> 3 + halvings for halvings in range(13) for eighths in (8, 7, 6, 5)}
    return tuple(sorted((size for size in sizes if size >= min(whole, LEAST_BYTES)), reverse=True))


def fitting_size(whole: int, round_payloads: int, updates: int, largest: int | None = None) -> int:
    """The largest with which a round of so many updates takes no more than `round_payloads` payloads.

    Those are of the `largest` size, which is a whole one until the host raises the compression.
    """
    sizes, largest = payload_sizes(whole), largest or whole
    most = min(largest, largest * round_payloads // max(updates, 1)) if round_payloads else largest
    return next((size for size in sizes if size <= most), sizes[-1])
