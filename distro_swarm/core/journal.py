"""Reports rounds in order, and says so when reported rounds are undone."""

from collections.abc import Callable

from ..ledger.chain import Block, counted_tokens
from ..ledger.standing import last_round
from ..protocol.identity import peer_id
from ..protocol.manifest import Rules
from ..protocol.reports import Reorg, Report, RoundDone


def mean_loss(block: Block, rules: Rules) -> float:
    tokens = [counted_tokens(update, rules) for update in block.updates]
    total = sum(tokens)
    return sum(update.loss * (count / total) for update, count in zip(block.updates, tokens, strict=True))


class Journal:
    def __init__(self, rules: Rules, report: Callable[[Report], None]) -> None:
        self._rules, self._report = rules, report
        self._reported = -1

    def went_to(self, round_: int) -> None:
        if round_ < self._reported:
            self._reported = round_
            self._report(Reorg(round_))

    def applied(self, block: Block, state: bytes | None) -> None:
        self._reported = block.round
        self._report(
            RoundDone(
                round=block.round,
                seal=block.id.hex(),
                state=state.hex() if state else None,
                loss=mean_loss(block, self._rules),
                contributors=sorted({peer_id(update.author) for update in block.updates}),
                tokens=block.totals.tokens,
                updates=block.totals.updates,
                rounds=last_round(block.standing, self._rules),
            )
        )
