"""The sizes that a payload may have in a run with `round_payloads`."""

from functools import cache

LEAST_BYTES = 16


@cache
def payload_sizes(whole: int) -> tuple[int, ...]:
    """Largest first. Each halving has four, so that little of a round's bytes goes unused."""
    sizes = {whole * eighths >> 3 + halvings for halvings in range(13) for eighths in (8, 7, 6, 5)}
    return tuple(sorted((size for size in sizes if size >= min(whole, LEAST_BYTES)), reverse=True))


def fitting_size(whole: int, round_payloads: int, updates: int) -> int:
    """The largest with which a round of so many updates takes no more than `round_payloads` whole ones."""
    if not round_payloads:
        return whole
    sizes = payload_sizes(whole)
    return next((size for size in sizes if size * updates <= whole * round_payloads), sizes[-1])
