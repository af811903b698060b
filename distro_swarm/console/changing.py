"""The host's commands that change a run as it goes: its settings, its weights, its data and its successor."""

import difflib
from argparse import ArgumentTypeError
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from ..ledger.changes import in_force, sources_in
from ..ledger.standing import last_round
from ..optim.recipe import Recipe
from ..protocol.changes import Reschedule, Rollback, Settings, Successor
from ..protocol.data import Weight
from ..protocol.errors import FormatError, UserError
from ..protocol.identity import key_of
from ..protocol.limits import MAX_ROUNDS, MAX_SOURCES
from ..protocol.manifest import Manifest, Rules
from ..protocol.payload_sizes import payload_sizes
from ..protocol.stages import stage_indexes
from ..protocol.standing import Order, Standing
from ..store.kept import kept_checkpoints
from ..train.runfile.rules import times_for
from ..train.runfile.settings import plainly
from .flags import one_of
from .governing import issuing
from .units import ratio, seconds, whole_number

DENSEST = 16  # a lower compression acts as this


def _seconds(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return seconds(1, 86_400)(text)


_KEYS: dict[str, Callable[[str], Any]] = {
    "optimizer.lr": float,
    "optimizer.warmup": whole_number(1, MAX_ROUNDS),
    "optimizer.schedule": one_of("default", "constant", "decay"),
    "optimizer.weight_decay": float,
    "optimizer.compression": ratio(8, 10**6),
    "swarm.batch_tokens": whole_number(0, 2**48),
    "swarm.token_cap": whole_number(1, 2**40),
    "swarm.round_seconds": _seconds,
    "swarm.grace_seconds": _seconds,
    "swarm.patience_seconds": _seconds,
    "swarm.checkpoint_every": whole_number(1, 10_000),
    "swarm.round_payloads": whole_number(0, 4_096),
    "swarm.admission": one_of("work", "invite"),
    "evaluation.node": key_of,
}
_NEW_RUN = "Export the weights, start a new run from them, and name it with `distro-bootstrap successor`."
_FIXED = {
    "run.rounds": ("the run's length has commands of its own", "Use `distro-bootstrap extend` or `end`."),
    "run.": ("it is part of the run's id", _NEW_RUN),
    "model.": ("every checkpoint and update is of this model", _NEW_RUN),
    "optimizer.whiten": ("the peers' momenta were made with it", _NEW_RUN),
    "optimizer.stateless": ("the peers' memory was fitted to it", _NEW_RUN),
    "swarm.min_peers": (
        "it applies only to the first round",
        "Use `distro-bootstrap pause` to wait for peers.",
    ),
    "swarm.checkpoint_updates": ("it bounds a joiner's download", "Set swarm.checkpoint_every."),
    **{
        f"swarm.{key}": ("a joiner relies on it before it has the log", _NEW_RUN)
        for key in (*Rules.__struct_fields__, "receipts")
        if f"swarm.{key}" not in (*_KEYS, "swarm.rounds", "swarm.min_peers", "swarm.checkpoint_updates")
    },
    "data.": (
        "the log names the shards that were made with it",
        "Add other data with `distro-bootstrap add-data`, and set data.NAME.weight=0 for the old.",
    ),
    "evaluation.": ("scores must stay comparable", "Run other tasks with `distro-peer eval --tasks`."),
}


def _full_key(written: str, sources: Sequence[str]) -> str:
    key = written.strip().lower()
    for name in sources:
        if key in (f"data.{name.lower()}", f"data.{name.lower()}.weight"):
            return f"data.{name}.weight"
    key = key.replace("-", "_")
    for known in (*_KEYS, *_FIXED):
        key = known if key == known.partition(".")[2] else key
    if key in _KEYS:
        return key
    if key.startswith("data.") and key.endswith(".weight"):
        raise UserError(f"{written} names no source of this run.", f"It has: {', '.join(sources) or 'none'}.")
    for start, (reason, remedy) in _FIXED.items():
        if key == start or (start.endswith(".") and key.startswith(start)):
            raise UserError(f"{written} cannot change during a run: {reason}.", remedy)
    close = difflib.get_close_matches(key.replace("learning_rate", "lr"), _KEYS, n=1, cutoff=0.5)
    raise UserError(
        f"{written!r:.60} is not a setting.",
        f"Did you mean {close[0]}?" if close else f"Use data.NAME.weight, or one of: {', '.join(_KEYS)}.",
    )


def _values(words: Sequence[str], sources: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for word in words:
        written, equals, text = word.partition("=")
        if not equals:
            raise UserError(
                f"{word!r:.60} has no value.", "Write it like optimizer.lr=0.001, with no spaces."
            )
        if (key := _full_key(written, sources)) in values:
            raise UserError(f"{key} is given twice.", "Give it once.")
        try:
            values[key] = _KEYS.get(key, _weight)(text.strip())
        except (ArgumentTypeError, FormatError, msgspec.ValidationError) as error:
            raise UserError(f"{key} is not valid: {error}.", "Correct it.") from None
        except ValueError:
            raise UserError(
                f"{key} is not valid: {text!r:.40} is not a number.", "Write it like 0.5."
            ) from None
    return values


def _weight(text: str) -> float:
    weight: float = msgspec.convert(float(text), Weight)
    return weight


def _payload_bytes(compression: int, manifest: Manifest) -> int:
    founded = Recipe.from_wire(manifest.optimizer).compression
    if max(compression, DENSEST) < founded:
        raise UserError(
            f"The compression cannot go below {founded:,.0f}, which the run was founded with: "
            "volunteers' disks and links were fitted to updates of that size.",
            _NEW_RUN,
        )
    most = manifest.payload_bytes * max(founded, DENSEST) / max(compression, DENSEST)
    if not (fitting := [size for size in payload_sizes(manifest.payload_bytes) if size <= most]):
        raise UserError(
            f"A compression of {compression:,} leaves no room for an update.", "Choose a lower one."
        )
    return fitting[0]


def _swarm_settings(chosen: dict[str, Any], rules: Rules) -> dict[str, Any]:
    """With what follows from them, as when a run is founded."""
    if "round_seconds" in chosen or "grace_seconds" in chosen:
        chosen = (
            times_for(chosen.get("round_seconds", rules.round_seconds), chosen.get("grace_seconds")) | chosen
        )
    if chosen.get("batch_tokens", 0) > rules.token_cap:
        chosen.setdefault("token_cap", min(chosen["batch_tokens"], 2**40))
    try:
        msgspec.convert(list((msgspec.structs.asdict(rules) | chosen).values()), Rules)
    except msgspec.ValidationError as error:
        raise UserError(f"The round times are not valid: {plainly(error)}.", "Correct them.") from None
    return chosen


def _reschedule(values: dict[str, Any], old_lr: float) -> Reschedule | None:
    shape, warmup, lr = (values.get(f"optimizer.{key}") for key in ("schedule", "warmup", "lr"))
    if warmup and shape == "decay":
        raise UserError(
            "The rate cannot warm up and decay at once.", "Set the decay once the warm-up is over."
        )
    if not warmup:
        return Reschedule(shape) if shape else None
    return Reschedule(shape, warmup, old_lr / lr if lr and lr > old_lr else 0.0)


def _order_to_set(words: Sequence[str], standing: Standing, manifest: Manifest) -> dict[str, Any]:
    sources = {source.name: source.weight for source in sources_in(standing, manifest)}
    values = _values(words, list(sources))
    weights = {name: values[key] for name in sources if (key := f"data.{name}.weight") in values}
    if weights and not any((sources | weights).values()):
        raise UserError("No source of data would have any weight.", "Leave one above 0.")
    if (admission := values.pop("swarm.admission", None)) and not manifest.rules.by_work:
        raise UserError("Only a run that was founded with admission by work can close and open it.", _NEW_RUN)
    swarm = {key.removeprefix("swarm."): value for key, value in values.items() if key.startswith("swarm.")}
    chosen: dict[str, Any] = _swarm_settings(swarm, in_force(standing, manifest.rules)) | {
        "lr": values.get("optimizer.lr"),
        "weight_decay": values.get("optimizer.weight_decay"),
        "is_closed": admission and admission == "invite",
        "evaluator": values.get("evaluation.node"),
    }
    if compression := values.get("optimizer.compression"):
        chosen["payload_bytes"] = _payload_bytes(compression, manifest)
    for field in msgspec.structs.fields(Settings):
        try:
            chosen[field.name] = msgspec.convert(chosen.get(field.name, field.default), field.type)
        except msgspec.ValidationError as error:
            raise UserError(f"{field.name} is not valid: {plainly(error)}.", "Correct it.") from None
    old_lr = Recipe.from_wire(manifest.optimizer).changed(standing.settings).lr
    settings = msgspec.structs.replace(Settings(**chosen), weights=tuple(weights.items()))
    return {"settings": settings, "reschedule": _reschedule(values, old_lr)}


def set_settings(folder: Path, words: Sequence[str]) -> Order:
    with issuing(folder, to_change=True) as issuer:
        return issuer.order("set", **_order_to_set(words, issuer.planned(), issuer.manifest))


def roll_back(folder: Path, round_: int) -> tuple[Order, str]:
    """Returns advice too."""
    with issuing(folder, to_change=True) as issuer:
        head = issuer.head()
        kept = {one.round: one for one in kept_checkpoints(issuer.home.log, issuer.home.blobs)}
        if not (checkpoint := kept.get(round_)):
            raise UserError(
                f"This home keeps no checkpoint of round {round_:,}.",
                f"Choose one of: {', '.join(map(str, kept))}." if kept else "Let its node catch up first.",
            )
        index = issuer.home.blobs.index(checkpoint.weights)
        stages = tuple(one.id for one in stage_indexes(index, issuer.manifest.stages)) if index else ()
        order = issuer.order(
            "rollback", rollback=Rollback(round_, checkpoint.seal, checkpoint.weights, stages)
        )
        is_over = head.round >= last_round(issuer.planned(), issuer.manifest.rules)
    advice = (
        "The run is over, so it takes effect only after" if is_over else "To make up for the lost rounds, use"
    )
    return order, f"{advice} `distro-bootstrap extend {max(head.round - round_, 1)}`."


def add_data(
    folder: Path, name: str, keys: dict[str, Any], progress: Callable[[str, int, int | None], None]
) -> Order:
    """`keys` are those of a run file's [data.NAME] section."""
    from ..train.data.notes import warned
    from ..train.parts import make_source
    from ..train.plans import save_plan
    from ..train.run_data import plan_of
    from ..train.runfile.reading import check_source_name, source_section
    from ..train.tasks.catalog import encoder_of

    def check(standing: Standing) -> None:
        sources = sources_in(standing, issuer.manifest)
        check_source_name(name, (source.name for source in sources))
        if len(sources) == MAX_SOURCES:
            raise UserError(f"A run has at most {MAX_SOURCES} sources of data.", _NEW_RUN)

    section = source_section(keys)
    with issuing(folder, to_change=True) as issuer:
        check(issuer.planned())
        encoder = encoder_of(issuer.manifest, issuer.home.blobs) if issuer.manifest.sources else None
    if encoder is None:
        raise UserError("In this run the swarm holds no data.", "Each peer can change its own.")
    plan = plan_of(name, section, Path, section.dataset)
    with warned():  # this may take hours, so other orders can be given meanwhile
        source = make_source(plan, encoder, issuer.home.blobs, progress)
    with issuing(folder, to_change=True) as issuer:
        check(issuer.planned())
        save_plan(issuer.home.plans_path, plan)
        return issuer.order_data(source)


def name_successor(folder: Path, address: str, run: bytes) -> Order:
    with issuing(folder, to_change=True) as issuer:
        if run == issuer.manifest.id:
            raise UserError(
                "That address is of this same run.", "Give the next run's `distro-peer join` address."
            )
        return issuer.order("successor", successor=Successor(run, address))
