"""A peer's part of a round: how long it trains, given `batch_tokens`, and how much it sends."""

from statistics import median

from ..protocol.limits import MAX_UPDATES_PER_SEAL
from ..protocol.manifest import Manifest, Rules
from ..protocol.payload_sizes import fitting_size
from .chain import Block, counted_tokens
from .changes import in_force

MEASURED_ROUNDS = 3
FIRST_SHARE, LEAST_SHARE = 1 / 16, 1 / 1024  # of `round_seconds`


def payload_size(head: Block, manifest: Manifest) -> int:
    """For as many authors as the fullest of the last rounds had. A run's first rounds may have any number."""
    largest, rules = head.standing.settings.payload_bytes, in_force(head.standing, manifest.rules)
    counts = [len({author for author, _ in block.claims}) for block in head.ancestry(MEASURED_ROUNDS)]
    updates = max(counts) if all(counts) else MAX_UPDATES_PER_SEAL
    return fitting_size(manifest.payload_bytes, rules.round_payloads, updates, largest)


def batch_seconds(head: Block, rules: Rules) -> float:
    """Scales the time that the last rounds took by how far they were from the target.

    Peers report their own times, so a round's median is taken.
    """
    blocks = (block for block in head.ancestry(MEASURED_ROUNDS) if block.updates)
    rounds = [block.updates for block in blocks if any(update.seconds for update in block.updates)]
    if not rounds:
        return FIRST_SHARE * rules.round_seconds
    seconds = sum(median(update.seconds for update in updates) for updates in rounds)
    tokens = sum(counted_tokens(update, rules) for updates in rounds for update in updates)
    wanted = seconds * rules.batch_tokens / tokens
    return min(max(wanted, LEAST_SHARE * rules.round_seconds), rules.round_seconds)
