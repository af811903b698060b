"""Each author's accepted work: a pure function of the chain, so every node shows the same figures."""

from collections.abc import Iterable
from itertools import takewhile

from ..protocol.limits import MAX_CREDITED
from ..protocol.manifest import Rules
from ..protocol.records import Checkpoint, Credit
from .chain import Block

FORFEITING = ("useless", "copied", "unassigned")  # what came before a fault or a revocation was sound

Credits = dict[bytes, Credit]


def credits_at(checkpoint: Checkpoint) -> Credits:
    return {credit.author: credit for credit in checkpoint.credits}


def credited(before: Credits, blocks: Iterable[Block], rules: Rules) -> Credits:
    """Once the table is full, new authors go unlisted; the chain's totals still count them."""
    after = dict(before)
    for block in blocks:
        for update in block.updates:
            if (old := after.get(update.author)) or len(after) < MAX_CREDITED:
                tokens, updates = (old.tokens, old.updates) if old else (0, 0)
                tokens = min(tokens + block.tokens_of(update, rules), 2**62)
                after[update.author] = Credit(update.author, tokens, updates + 1, block.round)
        for bar in takewhile(lambda bar: bar.round == block.round, reversed(block.standing.bars)):  # noqa: B023
            if bar.reason in FORFEITING and (old := after.get(bar.key)):
                after[bar.key] = Credit(
                    old.author, 0, old.updates, old.last_round, old.forfeited + old.tokens
                )
    return after
