"""How long a peer trains for one update, so that all of a round's updates add up to `batch_tokens`."""

from statistics import median

from ..protocol.manifest import Rules
from .chain import Block, counted_tokens

MEASURED_ROUNDS = 3
FIRST_SHARE, LEAST_SHARE = 1 / 16, 1 / 1024  # of `round_seconds`


def batch_seconds(head: Block, rules: Rules) -> float:
    """Scales the time that the last rounds took by how far they were from the target.

    Peers report their own times, so a round's median is taken.
    """
    rounds = [block.updates for block in head.ancestry(MEASURED_ROUNDS) if block.updates]
    if not rounds:
        return FIRST_SHARE * rules.round_seconds
    seconds = sum(median(update.seconds for update in updates) for updates in rounds)
    tokens = sum(counted_tokens(update, rules) for updates in rounds for update in updates)
    wanted = seconds * rules.batch_tokens / tokens
    return min(max(wanted, LEAST_SHARE * rules.round_seconds), rules.round_seconds)
