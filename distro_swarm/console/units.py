"""Sizes, speeds and hours as people write them."""

import re
from argparse import ArgumentTypeError
from dataclasses import dataclass
from datetime import time

_AMOUNT = re.compile(
    r"(\d{1,15}(?:\.\d{1,9})?) ?([kmgt]?)(i?)(b|bytes?|bits?|)(/s|ps|)", re.IGNORECASE | re.ASCII
)
_CLOCK = r"(\d{1,2})(?:[:.](\d\d))?\s*([ap]m)?"
MIN_BYTES_PER_SECOND = 8_000


def _amount(text: str, examples: str) -> tuple[float, str, str]:
    if not (match := _AMOUNT.fullmatch(" ".join(text[:40].split()))):
        raise ArgumentTypeError(f"{text[:40]!r} is not a number with a unit; write it like {examples}")
    number, prefix, binary, unit, per_second = match.groups()
    if not (prefix or unit):
        raise ArgumentTypeError(f"{text!r} needs a unit; write it like {examples}")
    power = " kmgt".index(prefix.lower() or " ")
    return float(number) * (1024 if binary else 1000) ** power, unit, per_second


def parse_size(text: str) -> int:
    amount, unit, per_second = _amount(text, examples := "8GB or 500MiB")
    if per_second or unit.lower().startswith("bit") or amount < 1:
        raise ArgumentTypeError(f"{text!r} is not a size in bytes; write it like {examples}")
    return int(amount)


def parse_rate(text: str) -> float:
    """In bytes a second."""
    amount, unit, per_second = _amount(text, examples := "10Mbit or 1.5MB/s")
    if unit.lower().startswith("bit") or (unit == "b" and per_second.lower() == "ps"):
        amount /= 8
    elif unit in ("", "b"):
        raise ArgumentTypeError(f"{text!r} could mean bits or bytes; write it like {examples}")
    if amount < MIN_BYTES_PER_SECOND:
        raise ArgumentTypeError(f"{text!r} is too slow to stay in a swarm; allow at least 64kbit")
    return amount


@dataclass(frozen=True)
class Hours:
    """Spans of local time. One may run past midnight."""

    spans: tuple[tuple[time, time], ...]

    def include(self, now: time) -> bool:
        return any(start <= now < end if start < end else not end <= now < start for start, end in self.spans)

    def __str__(self) -> str:
        return ", ".join(f"{start:%H:%M}-{end:%H:%M}" for start, end in self.spans)


def _time(hour: str, minute: str | None, half: str | None) -> time:
    if half and not 1 <= int(hour) <= 12:
        raise ValueError
    hours = int(hour) % 12 + 12 * (half.lower() == "pm") if half else int(hour)
    return time(0 if (hours, int(minute or 0)) == (24, 0) else hours, int(minute or 0))


def parse_hours(text: str) -> Hours:
    spans = []
    for part in text[:400].split(","):
        match = re.fullmatch(rf"{_CLOCK}\s*[-–—]\s*{_CLOCK}", part.strip(), re.IGNORECASE)
        try:
            if not match or bool(match[3]) != bool(match[6]):
                raise ValueError
            spans.append((_time(*match.groups()[:3]), _time(*match.groups()[3:])))
        except ValueError:
            raise ArgumentTypeError(
                f"{part[:40]!r} is not a span of hours; write it like 22:00-07:00"
            ) from None
    return Hours(tuple(spans))
