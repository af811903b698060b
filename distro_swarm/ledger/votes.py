"""How much each author counts in agreement: one each, or by its work in a run that admits by work."""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from ..protocol.manifest import Rules
from ..protocol.standing import Standing


class Votes(NamedTuple):
    standing: Standing
    rules: Rules

    def of(self, authors: Iterable[bytes]) -> int:
        if not self.rules.by_work:
            return len(set(authors))
        workers = self.standing.worker_by_key
        return sum(workers[key].weight for key in set(authors) if key in workers)

    @property
    def faults(self) -> int:
        """The votes that may be faulty."""
        return self.standing.total_weight // 3 if self.rules.by_work else self.rules.faults

    @property
    def too_few_to_judge(self) -> int:
        """It takes more votes than this to admit or exclude."""
        return self.standing.total_weight // 2 if self.rules.by_work else self.rules.faults

    def quantile(self, votes: int, ascending: Iterable[tuple[bytes, float]]) -> float:
        """The least value that authors with more than that many votes reach, such as a time of arrival.

        Infinity if all of them together have too few.
        """
        if not self.rules.by_work:
            return next((value for _, value in islice(ascending, votes, None)), float("inf"))
        for author, value in ascending:
            if (votes := votes - self.of([author])) < 0:
                return value
        return float("inf")
