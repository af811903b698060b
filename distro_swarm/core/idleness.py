"""How much of its recent time a trainer has spent idle while updates were travelling."""

import math

REMEMBERED_ROUNDS = 10


class Idleness:
    def __init__(self, round_seconds: float) -> None:
        self._memory_seconds = REMEMBERED_ROUNDS * round_seconds
        self._waited = self._watched = self._at = 0.0
        self._was_waiting: bool | None = None

    def note(self, is_waiting: bool | None, now: float) -> None:
        """None while it is not taking part in rounds."""
        if self._was_waiting is not None:
            kept = math.exp((self._at - now) / self._memory_seconds)
            self._waited = kept * self._waited + (1 - kept) * self._was_waiting
            self._watched = kept * self._watched + 1 - kept
        self._was_waiting, self._at = is_waiting, now

    @property
    def share(self) -> float | None:
        return min(1.0, self._waited / self._watched) if self._watched > 0.2 else None
