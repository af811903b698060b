"""Writes a run's curves as TensorBoard events, with the round as the step."""

import os
import time
from contextlib import suppress
from pathlib import Path

from ..protocol.errors import UserError
from ..train.requirements import require
from .observer.history import RoundRecord
from .sinks import Sink

QUEUED_EVENTS = 65_536  # the writer has its own thread, and makes the caller wait only when this is full
FLUSH_SECONDS = 5


def check_tensorboard(folder: Path) -> None:
    require("tensorboard", "--tensorboard")
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.access(path, os.F_OK))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(
            f"Cannot write TensorBoard logs to {folder}.",
            "Give --tensorboard a folder that you can write to.",
        )


class TensorBoardLog(Sink):
    def __init__(self, folder: Path) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._proto = event_pb2
        self._writer = EventFileWriter(str(folder), QUEUED_EVENTS, FLUSH_SECONDS)
        self._round: int | None = None

    def write(self, round_: int, scalars: dict[str, float]) -> None:
        event = self._proto.Event(wall_time=time.time(), step=round_)
        for tag, value in scalars.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._writer.add_event(event)

    def add_round(self, record: RoundRecord) -> None:
        if self._round is None or record.round <= self._round:
            # TensorBoard reads a session's start as "forget everything from this step on".
            start = self._proto.SessionLog(status=self._proto.SessionLog.START)
            self._writer.add_event(
                self._proto.Event(wall_time=time.time(), step=record.round, session_log=start)
            )
        self._round = record.round
        super().add_round(record)

    def close(self) -> None:
        with suppress(OSError):  # such as a full disk, which must not spoil the node's own shutdown
            self._writer.close()
