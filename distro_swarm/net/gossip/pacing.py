"""How fast an own update goes to the hub: somewhat faster than each of the others can come in.

A full uplink would hold up the acknowledgements that keep the download going.
"""

from collections import deque

from ...protocol.limits import PIECE_BYTES

UPLOAD_LEAD = 1.3
SAMPLE_BYTES = 4 * PIECE_BYTES


class StreamSpeed:
    """What the downlink can carry, judged by the quicker stretches of a hub's stream."""

    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=32)
        self._since: float | None = None
        self._bytes = 0
        self.bytes_per_second: float | None = None

    def note(self, size: int, now: float) -> None:
        if self._since is None:
            self._since, self._bytes = now, 0
            return
        self._bytes += size
        if self._bytes >= SAMPLE_BYTES and now > self._since:
            self._samples.append(self._bytes / (now - self._since))
            self._since, self._bytes = now, 0
            self.bytes_per_second = sorted(self._samples)[3 * len(self._samples) // 4]

    def pause(self) -> None:
        """Nothing is on its way, so the time until more comes says nothing of the link."""
        self._since = None


def upload_pace(download_speed: float | None, updates_to_come: int, least: float) -> float | None:
    if not (download_speed and updates_to_come):
        return None
    return max(UPLOAD_LEAD * download_speed / updates_to_come, least)
