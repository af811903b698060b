"""Puts changes in a chain's standing into words."""

from collections.abc import Iterator

from ..ledger.chain import Block
from ..ledger.standing import last_round
from ..protocol.identity import peer_id
from ..protocol.manifest import Rules
from ..protocol.reports import Excluded, Notice, Report
from ..protocol.standing import REASONS, Standing

MOST_LISTED = 16


def announce(before: Standing, head: Block, rules: Rules) -> Iterator[Report]:
    after = head.standing
    last, last_before = last_round(after, rules), last_round(before, rules)
    if last > last_before:
        yield Notice("run_extended", f"The host extended the run to {last:,} rounds.")
    elif last < last_before:
        yield Notice("run_ended", f"The run now ends at round {last:,}.")
    if after.paused and not before.paused:
        yield Notice("run_paused", f"The host paused the run at round {head.round:,}. This node waits.")
    elif before.paused and not after.paused and head.round < last:
        yield Notice("run_resumed", "The host resumed the run.")
    for bar in after.bars[-MOST_LISTED:]:
        is_identity = bar.key in after.holders or not rules.invite_only
        if is_identity and bar.key not in before.bar_on:
            yield Excluded(peer_id(bar.key), bar.round, bar.reason, REASONS[bar.reason])
