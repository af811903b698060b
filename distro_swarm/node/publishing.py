"""Writes a home's weights as a model folder, with its card."""

import sqlite3
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from ..dashboard.observer.chain import bounded
from ..dashboard.observer.history import HISTORY_FILE, History
from ..dashboard.observer.reports import SCORE
from ..ledger.chain import Block, mean_loss
from ..protocol.errors import UserError, VersionError
from ..protocol.records import Totals
from ..store.home import Home, open_home
from ..store.log import LogDamaged
from ..train.compute.spill import Spill
from ..train.data.sources import Progress
from ..train.export.folders import new_folder
from ..train.export.model_card import Curve, Story, write_card
from ..train.learner import Learner
from ..train.loops.buffers import decode_buffers, read_own_buffers
from ..train.spec import TaskSpec
from ..train.tasks.objective import ExportOptions, write_tensors
from ..train.tensorfile import read_tensors
from .replay import open_weights_at

CHART_POINTS = 256


def _logged_losses(home: Home, last: int) -> Curve:
    assert home.manifest is not None
    losses, first = [], home.log.root.round + 1
    with suppress(LogDamaged):  # a running node may cut its log meanwhile
        for round_ in range(last, first - 1, -(1 + max(last - first, 0) // CHART_POINTS)):
            seal, updates = home.log.read(round_)
            block = Block(seal.id, round_, None, Totals(), frozenset(), seal, tuple(updates))
            losses.append((round_, bounded(mean_loss(block, home.manifest.rules))))
    return losses[::-1]


def _watched(home: Home, last: int) -> tuple[dict[bytes, str], dict[str, Curve], dict[str, Curve]]:
    """Names, losses and scores. Only a node with a dashboard has more than the log's losses."""

    def until(rounds: list[int], values: list[float]) -> Curve:
        return [(round_, value) for round_, value in zip(rounds, values, strict=True) if round_ <= last]

    if (path := home.folder / HISTORY_FILE).exists():
        with suppress(sqlite3.Error, VersionError), closing(History(path)) as history:
            rounds, held_out = history.rounds(CHART_POINTS), history.held_out()
            return (
                {peer.key: peer.name for peer in history.peers()},
                {
                    "Training": until(rounds.round, rounds.loss),
                    "Held-out": until(held_out.round, held_out.value),
                },
                {name: until(one.round, one.value) for name, one in history.series(SCORE).items()},
            )
    return {}, {"Training": _logged_losses(home, last)}, {}


def export(
    home_folder: Path,
    folder: Path,
    round_: int | None,
    options: ExportOptions,
    private_data: Path | None,
    progress: Progress,
) -> tuple[int, bytes]:
    """Returns the round, and the weights' checksum."""
    replica, at = open_weights_at(home_folder, "cpu", private_data, round_, progress, needs_model=False)
    spec, metadata = TaskSpec.of(replica.manifest), {}
    if (options.lora or options.base_model) and not getattr(spec.model, "lora", None):
        raise UserError("This run trains no LoRA adapter.", "Leave out --lora and --base-model.")
    with open_home(home_folder, writing=False) as home, new_folder(folder) as partial:
        progress("Writing the model", 0, None)
        if isinstance(replica, Learner):
            replica.objective.prepare_to_measure()
            replica.objective.export(partial, replace(options, spill=Spill(home.folder)))
            metadata = replica.objective.card_metadata(options)
        else:
            frozen = spec.assets.get("frozen")
            fixed = read_tensors(home.blobs.stream(frozen), home.blobs.size([frozen])) if frozen else {}
            buffers = decode_buffers(at.block.standing.buffers or read_own_buffers(home), fixed)
            write_tensors(partial, fixed | buffers | replica.weights, options)
        watched = _watched(home, at.block.round)
        write_card(
            partial, Story(replica.manifest, at.block, at.state, at.credits, at.deal, *watched), metadata
        )
        progress("Writing the model", 1, 1)
    return at.block.round, at.state
