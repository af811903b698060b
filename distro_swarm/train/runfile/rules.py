"""The ledger's rules for a run that does not choose them."""

from typing import Any

import msgspec

from ...protocol.limits import MIB
from ...protocol.manifest import Rules

LEAST_LOG_BYTES = 32 * MIB  # between checkpoints; less is no burden to a joiner


def updates_between_checkpoints(parameters: int, payload_bytes: int) -> int:
    """So that the log that a joiner needs is at most half the size of the checkpoint before it."""
    return max(1, max(4 * parameters // 2, LEAST_LOG_BYTES) // payload_bytes)


def with_checkpoints(rules: Rules, parameters: int, payload_bytes: int) -> Rules:
    between = updates_between_checkpoints(parameters, payload_bytes)
    if rules.round_payloads:  # the log then grows with its rounds, however many updates they have
        rounds = min(rules.checkpoint_every, max(1, between // rules.round_payloads))
        return msgspec.structs.replace(rules, checkpoint_every=rounds)
    return msgspec.structs.replace(rules, checkpoint_updates=rules.checkpoint_updates or between)


def times_for(seconds: float, grace: float | None) -> dict[str, float]:
    grace = max(0.5, seconds / 5) if grace is None else grace
    patience = min(max(2.5 * seconds, seconds + 4 * grace, 5.0), 86_400.0)
    return {"round_seconds": seconds, "grace_seconds": grace, "patience_seconds": patience}


def derive_rules(
    rounds: int, parameters: int, sample_tokens: int, chosen: dict[str, Any], *, can_check: bool = False
) -> Rules:
    """Larger models get longer rounds, and a cap that only a fast GPU reaches.

    `can_check` says whether one peer can compute another's samples again.
    """
    chosen = chosen.copy()
    admission, receipts = chosen.pop("admission", "open"), chosen.pop("receipts", None)
    if admission != "open":
        chosen["by_work" if admission == "work" else "invite_only"] = True
    if parameters < 2e6:
        seconds, cap = 2.0, 8 * sample_tokens if sample_tokens > 1 else 32
    else:
        seconds = 5.0 if parameters < 1e7 else 15.0 if parameters < 5e8 else 60.0
        cap = (128 if parameters < 1e7 else 512) * sample_tokens
    defaults: dict[str, Any] = times_for(chosen.get("round_seconds", seconds), chosen.get("grace_seconds"))
    defaults["token_cap"] = min(chosen.get("batch_tokens") or cap, 2**40)
    if chosen.get("invite_only"):
        defaults |= {"faults": 1, "audits": True}
    defaults["audits"] = chosen.get("audits", chosen.get("by_work") or defaults.get("audits", False))
    if can_check and defaults["audits"] and receipts is not False:
        defaults["receipt_tokens"] = sample_tokens
    return msgspec.convert(msgspec.structs.astuple(Rules(rounds=rounds, **defaults | chosen)), Rules)
