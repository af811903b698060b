"""Where a run's curves go besides the dashboard, with the round as the step."""

from abc import ABC, abstractmethod

from .observer.history import RoundRecord


class Sink(ABC):
    @abstractmethod
    def write(self, round_: int, scalars: dict[str, float]) -> None:
        """It must not make the node's loop wait."""

    @abstractmethod
    def close(self) -> None: ...

    def add_round(self, record: RoundRecord) -> None:
        scalars: dict[str, float] = {"swarm/trainers": record.trainers, "round/tokens": record.tokens}
        if record.loss:  # 0 if nobody told it
            scalars["loss/training"] = record.loss
        if record.seconds:
            scalars |= {
                "round/seconds": record.seconds,
                "swarm/tokens_per_second": record.tokens / record.seconds,
            }
        self.write(record.round, scalars)
