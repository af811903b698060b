"""A run's settings and data as of some round: those of its manifest, with the host's changes."""

from functools import lru_cache

from msgspec.structs import asdict, replace

from ..protocol.changes import Reschedule, Schedule, Settings, usual_warmup
from ..protocol.data import DataSource
from ..protocol.limits import MAX_SOURCES
from ..protocol.manifest import Manifest, Rules
from ..protocol.standing import Standing

LEAST_REWARMING = 10  # rounds


def in_force(standing: Standing, founded: Rules) -> Rules:
    return _changed(founded, standing.settings) if standing.orders else founded


@lru_cache(maxsize=64)
def _changed(rules: Rules, settings: Settings) -> Rules:
    chosen = asdict(rules)
    chosen |= {
        name: value for name, value in asdict(settings).items() if name in chosen and value is not None
    }
    least = chosen["round_seconds"] + 2 * chosen["grace_seconds"]
    return Rules(**chosen | {"patience_seconds": max(chosen["patience_seconds"], least)})


def sources_in(standing: Standing, manifest: Manifest) -> tuple[DataSource, ...]:
    """A source keeps its place for good."""
    if not (standing.sources or standing.settings.weights):
        return manifest.sources
    named = {source.name: source for source in (*manifest.sources, *standing.sources)}
    weights = dict(standing.settings.weights)
    return tuple(replace(one, weight=weights.get(name, one.weight)) for name, one in named.items())[
        :MAX_SOURCES
    ]


def merged(old: Settings, new: Settings) -> Settings:
    weights = tuple((dict(old.weights) | dict(new.weights)).items())[:MAX_SOURCES]
    given = {name: value for name, value in asdict(new).items() if value is not None}
    return replace(old, **given | {"weights": weights})


def with_source(sources: tuple[DataSource, ...], new: DataSource) -> tuple[DataSource, ...]:
    return tuple({one.name: one for one in (*sources, new)}.values())[:MAX_SOURCES]


def rescheduled(old: Schedule, change: Reschedule, round_: int, last: int, new_last: int) -> Schedule:
    """`last` is the run's last round before the order."""
    if change.curve:
        return Schedule(curve=change.curve)
    starts_again = change.warmup or round_ > last  # a decay that has run out would leave no rate
    shape = change.shape or ("default" if old.shape == "decay" and starts_again else old.shape)
    share = float(old.share_at(round_, last)) * change.factor
    since = min(round_, last) - (share == 0)  # no round goes without a step
    return Schedule(shape, since, share, change.warmup or max(usual_warmup(new_last), LEAST_REWARMING))
