"""Which stage a peer starts with. Its home remembers that, and whether it may move."""

from collections.abc import Iterable
from dataclasses import replace

from ..core.config import Config
from ..core.staging import holder_of
from ..net.pipeline.balance import first_stage
from ..protocol.errors import UserError
from ..protocol.status import Status
from ..store.home import Home

_FACT = "stage"


def note_stage(home: Home, stage: int, *, may_move: bool) -> None:
    home.log.set_fact(_FACT, bytes([stage, may_move]))


def noted_stage(home: Home) -> tuple[int, bool]:
    stage, may_move = home.log.fact(_FACT) or bytes(2)
    return stage, bool(may_move)


def with_stage(home: Home, config: Config, statuses: Iterable[Status]) -> Config:
    assert home.manifest is not None
    stages, (noted, noted_may_move) = len(home.manifest.stages), noted_stage(home)
    if not (config.stage or config.may_move):
        if noted and not config.trains:
            raise UserError(f"{home.folder} holds only stage {noted} of the model.", "Use another --home.")
        return replace(config, stage=noted, may_move=noted_may_move)
    if not stages or config.stage > stages:
        remedy = f"Use --stage auto, or 1 to {stages}." if stages else "Leave out --stage."
        raise UserError(f"This run has {stages or 'no'} stages.", remedy)
    if not noted and any(kept.whole for kept in home.log.checkpoints()):
        raise UserError(
            f"{home.folder} holds the whole model, which a stage would replace.",
            "Use another --home for the stage.",
        )
    holders = {status.author: holder for status in statuses if (holder := holder_of(status, stages))}
    stage = config.stage or noted or first_stage(holders, stages, home.identity().key)
    note_stage(home, stage, may_move=config.may_move)
    return replace(config, stage=stage)
