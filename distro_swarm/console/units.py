"""Numbers, sizes, speeds and hours as people write them."""

import re
import zoneinfo
from argparse import ArgumentTypeError
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import time
from fractions import Fraction

MAX_CHARS = 40
MIN_BYTES_PER_SECOND = 8_000

_NUMBER = r"(?:\d+(?:_\d+)*(?:\.\d+)?|\.\d+)(?:e\+?\d\d?)?"
_AMOUNT = (
    rf"({_NUMBER}) ?(kilo|mega|giga|tera|[kmgt]|)(i?)(b|bytes?|bits?|) ?(/ ?s(?:ec|econd)?|ps|per second|)"
)
_SCALES = {"k": 10**3, "m": 10**6, "b": 10**9, "bn": 10**9, "g": 10**9}
_SCALES |= {"thousand": 10**3, "million": 10**6, "billion": 10**9}
_DURATIONS = dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1)
_DURATIONS |= dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60)
_DURATIONS |= dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3_600)
_DURATIONS |= dict.fromkeys(("d", "day", "days"), 86_400)
_CLOCK = r"(\d{1,2})(?:[:.](\d\d))?\s*([ap]m)?"


def _match(pattern: str, text: str) -> re.Match[str] | None:
    text = " ".join(text.split())
    return re.fullmatch(pattern, text, re.IGNORECASE | re.ASCII) if len(text) <= MAX_CHARS else None


def _whole(text: str, units: dict[str, int]) -> int | None:
    """None also for 1.500 and 1,500k, which mean other numbers where the comma is the decimal mark."""
    if grouped := _match(r"[1-9]\d{0,2}([, '])\d{3}(?:\1\d{3})*", text):
        return int(grouped[0].replace(grouped[1], ""))
    if _match(r"\d+\.\d{3}", text) or not (match := _match(rf"({_NUMBER}) ?({'|'.join(units)}|)", text)):
        return None
    value = Fraction(match[1]) * units.get(match[2].lower(), 1)
    return int(value) if value.denominator == 1 else None


def _bounded(
    what: str, units: dict[str, int], lowest: int, highest: int, tail: str = ""
) -> Callable[[str], int]:
    def parse(text: str) -> int:
        value = _whole(re.sub(f"({tail})$", "", text.strip()), units)
        if value is None or not lowest <= value <= highest:
            raise ArgumentTypeError(f"{text[:MAX_CHARS]!r} is not {what} from {lowest:,} to {highest:,}")
        return value

    return parse


def whole_number(lowest: int, highest: int) -> Callable[[str], int]:
    """Also as 10,000, 1e4, 10k or 1.2B."""
    return _bounded("a whole number", _SCALES, lowest, highest)


def above_zero(highest: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with suppress(ValueError):
            if 0 < float(text) <= highest:
                return float(text)
        raise ArgumentTypeError(f"{text!r:.40} is not a number above 0 and up to {highest:,g}")

    return parse


def duration(seconds: float) -> str:
    unit, name = next(
        (one for one in ((86_400, "days"), (3_600, "h"), (60, "min")) if seconds >= 2 * one[0]), (1, "s")
    )
    return f"{seconds / unit:,.1f} {name}"


def ratio(lowest: int, highest: int) -> Callable[[str], int]:
    """Also as 1000x or 1000:1."""
    return _bounded("a whole ratio", _SCALES, lowest, highest, tail="[xX×]|:1")


def seconds(lowest: int, highest: int) -> Callable[[str], int]:
    """Also as 90s, 5 min or 1.5h."""
    return _bounded("a whole number of seconds", _DURATIONS, lowest, highest)


def _amount(text: str, examples: str) -> tuple[float, str, str]:
    if not (match := _match(_AMOUNT, text)):
        raise ArgumentTypeError(f"{text[:MAX_CHARS]!r} is not a number with a unit; write it like {examples}")
    number, prefix, binary, unit, per_second = match.groups()
    if not (prefix or unit):
        raise ArgumentTypeError(f"{text!r} needs a unit; write it like {examples}")
    power = " kmgt".index(prefix[:1].lower() or " ")
    return float(number) * (1024 if binary else 1000) ** power, unit, per_second


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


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
    """Spans of the day. One may run past midnight."""

    spans: tuple[tuple[time, time], ...]
    zone: zoneinfo.ZoneInfo | None = None  # None is this machine's

    def include(self, now: time) -> bool:
        return any(start <= now < end if start < end else not end <= now < start for start, end in self.spans)

    def __str__(self) -> str:
        spans = ", ".join(f"{start:%H:%M}-{end:%H:%M}" for start, end in self.spans)
        return f"{spans} {self.zone}" if self.zone else spans


def _time(hour: str, minute: str | None, half: str | None) -> time:
    if half and not 1 <= int(hour) <= 12:
        raise ValueError
    hours = int(hour) % 12 + 12 * (half.lower() == "pm") if half else int(hour)
    return time(0 if (hours, int(minute or 0)) == (24, 0) else hours, int(minute or 0))


def _zone(name: str) -> zoneinfo.ZoneInfo:
    known = {key.lower(): key for key in zoneinfo.available_timezones() if "/" in key or key == "UTC"}
    if name.lower() not in known:  # EST and the like are left out: they ignore summer time
        raise ArgumentTypeError(f"{name[:MAX_CHARS]!r} is not a known time zone; write it like Europe/Berlin")
    return zoneinfo.ZoneInfo(known[name.lower()])


def parse_hours(text: str) -> Hours:
    spans, zone = [], None
    if zoned := re.fullmatch(r"(.*\d.*?),?\s+([a-z]{3}[\w/+-]*)", text[:400].strip(), re.IGNORECASE):
        text, zone = zoned[1], _zone(zoned[2])
    for part in re.split("[,;]", text[:400]):
        match = re.fullmatch(rf"{_CLOCK}\s*(?:[-–—]|to)\s*{_CLOCK}", part.strip(), re.IGNORECASE)
        try:
            if not match or bool(match[3]) != bool(match[6]):
                raise ValueError
            spans.append((_time(*match.groups()[:3]), _time(*match.groups()[3:])))
        except ValueError:
            raise ArgumentTypeError(
                f"{part[:40]!r} is not a span of hours; write it like 22:00-07:00"
            ) from None
    return Hours(tuple(spans), zone)
