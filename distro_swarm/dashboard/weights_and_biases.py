"""Sends a run's curves to Weights & Biases."""

import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..protocol.manifest import Manifest
from .sinks import Sink

QUEUED_ROUNDS = 65_536
CLOSING_SECONDS = 30


class WandbLog(Sink):
    """A thread of its own talks to the service, which may be slow or away."""

    def __init__(
        self, project: str, manifest: Manifest, node: str, folder: Path, warn: Callable[[str], None]
    ) -> None:
        self._rows: queue.Queue[dict[str, float] | None] = queue.Queue(QUEUED_ROUNDS)
        self._thread = threading.Thread(
            target=self._send, args=(project, manifest, node, folder, warn), name="wandb", daemon=True
        )
        self._thread.start()

    def _send(
        self, project: str, manifest: Manifest, node: str, folder: Path, warn: Callable[[str], None]
    ) -> None:
        import wandb

        entity, _, name = project.rpartition("/")
        # By default it would upload the command line, which may hold an invitation, and the terminal.
        settings = wandb.Settings(
            console="off",
            silent=True,
            x_disable_meta=True,
            x_disable_stats=True,
            disable_git=True,
            save_code=False,
        )
        try:
            run = wandb.init(
                entity or None,
                name,
                dir=folder,
                id=f"{manifest.id.hex()[:16]}-{node[-8:]}",
                name=manifest.name,
                resume="allow",
                config={"parameters": manifest.parameters, **manifest.optimizer},
                settings=settings,
            )
            run.define_metric("*", step_metric="round")  # its own step can never go back, and a round can
            while (row := self._rows.get()) is not None:
                run.log(row)
            run.finish()
        except Exception as error:  # it raises those of its login, its service and its own process
            warn(f"Cannot log to Weights & Biases: {error!r:.200}. Check `wandb login`.")

    def write(self, round_: int, scalars: dict[str, float]) -> None:
        with suppress(queue.Full):
            self._rows.put_nowait({"round": round_, **scalars})

    def close(self) -> None:
        with suppress(queue.Full):
            self._rows.put_nowait(None)
        self._thread.join(CLOSING_SECONDS)
