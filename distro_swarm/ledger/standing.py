"""How orders, invitations and findings change a chain's standing."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from ..protocol.admission import Pass
from ..protocol.limits import MAX_BARRED, MAX_FINDINGS, MAX_INVITATIONS
from ..protocol.manifest import Rules
from ..protocol.records import Update
from ..protocol.standing import Accusation, Bar, Order, Reason, Standing
from .changes import merged, rescheduled, with_source
from .votes import Votes

FINDING_ROUNDS = 256  # then it lapses, so that rare mistakes never add up to an exclusion
FINDINGS_PER_ACCUSER = 16


def last_round(standing: Standing, rules: Rules) -> int:
    return rules.rounds if standing.rounds is None else standing.rounds


def bar_against(standing: Standing, key: bytes, admission: Pass | None) -> Bar | None:
    return standing.bar_on.get(key) or (standing.bar_on.get(admission.author) if admission else None)


def is_member(standing: Standing, key: bytes) -> bool:
    """By work or by invitation."""
    return key not in standing.bar_on and (key in standing.worker_by_key or key in standing.holders)


def is_welcome(standing: Standing, update: Update, rules: Rules) -> bool:
    """An update's pass must have been checked already."""
    if bar_against(standing, update.author, update.admission):
        return False
    if not rules.has_invitations or is_member(standing, update.author):
        return True
    is_free = update.admission is not None and update.admission.author not in standing.holder_of
    return is_free and len(standing.members) < MAX_INVITATIONS


def _barring(standing: Standing, key: bytes, reason: Reason, round_: int) -> Standing:
    if key in standing.bar_on or len(standing.bars) == MAX_BARRED:
        return standing
    return replace(standing, bars=(*standing.bars, Bar(key, reason, round_)))


def due_orders(standing: Standing, orders: Iterable[Order]) -> list[Order]:
    """Those that come next, one for each number."""
    due: list[Order] = []
    for order in sorted(orders, key=lambda order: (order.sequence, order.id)):
        if order.sequence == standing.orders + len(due) + 1:
            due.append(order)
    return due


def after_orders(standing: Standing, orders: Iterable[Order], round_: int, rules: Rules) -> Standing:
    for order in due_orders(standing, orders):
        last = last_round(standing, rules)
        standing = _after_order(replace(standing, orders=order.sequence), order, round_, last)
        if order.reschedule:
            new_last = last_round(standing, rules)
            schedule = rescheduled(standing.schedule, order.reschedule, round_, last, new_last)
            standing = replace(standing, schedule=schedule)
    return standing


def _after_order(standing: Standing, order: Order, round_: int, last: int) -> Standing:
    match order.kind:
        case "pause" | "resume":
            return replace(standing, paused=order.kind == "pause")
        case "extend":
            return replace(standing, rounds=max(order.rounds, last))
        case "end":
            return replace(standing, rounds=min(round_, last), paused=False)
        case "revoke" if order.target:
            for key in (order.target, standing.holder_of.get(order.target, order.target)):
                standing = _barring(standing, key, "revoked", round_)
        case "set" if order.settings:
            due = round_ if order.settings.checkpoint_every else standing.checkpoint_due
            return replace(standing, settings=merged(standing.settings, order.settings), checkpoint_due=due)
        case "rollback" if order.rollback:
            return replace(standing, rollback=order.rollback, rolled_back_at=round_, checkpoint_due=round_)
        case "add-data" if order.source:
            return replace(standing, sources=with_source(standing.sources, order.source))
    return standing


def is_in_effect(standing: Standing, orders: Sequence[Order], round_: int, rules: Rules) -> bool:
    """Whether a standing shows the first of these orders, or a later one that has overruled it.

    Its count of orders cannot tell: a host that restores a backup signs a number for the second time.
    """
    again = standing
    for order in orders:
        again = after_orders(replace(again, orders=order.sequence - 1), [order], round_, rules)
        shown = ("paused", "bars", "settings", "sources", "rollback")
        is_same = all(getattr(again, name) == getattr(standing, name) for name in shown)
        if is_same and last_round(again, rules) == last_round(standing, rules):
            return True
    return False


def goes_on(standing: Standing, orders: Sequence[Order], round_: int, rules: Rules) -> bool:
    """Whether a chain takes that round. A paused one needs an order, and a finished one an extension."""
    if not standing.paused and round_ <= last_round(standing, rules):
        return True
    after = after_orders(standing, orders, round_, rules)
    return after.orders > standing.orders and round_ <= last_round(after, rules)


def _after_findings(standing: Standing, updates: Sequence[Update], round_: int, rules: Rules) -> Standing:
    new = [Accusation(update.author, finding, round_) for update in updates for finding in update.findings]
    if not (new and rules.audits):
        return standing
    live: dict[tuple[bytes, bytes], Accusation] = {}
    made: Counter[bytes] = Counter()
    for one in reversed((*standing.accusations, *new)):
        pair = one.accuser, one.finding.accused
        if pair in live or pair[0] == pair[1] or round_ - one.round >= FINDING_ROUNDS:
            continue
        if made[one.accuser] < FINDINGS_PER_ACCUSER and standing.bar_on.keys().isdisjoint(pair):
            made[one.accuser] += 1
            live[pair] = one
    accusers, votes = defaultdict(list), Votes(standing, rules)
    for accuser, accused in live:
        accusers[accused].append(accuser)
    for accused in sorted(accusers):
        if votes.of(accusers[accused]) > votes.too_few_to_judge:
            offences = sorted(one.finding.offence for (_, key), one in live.items() if key == accused)
            standing = _barring(standing, accused, max(offences, key=offences.count), round_)
    kept = [one for pair, one in live.items() if standing.bar_on.keys().isdisjoint(pair)][:MAX_FINDINGS]
    return replace(standing, accusations=tuple(reversed(kept)))


def after_round(standing: Standing, updates: Sequence[Update], round_: int, rules: Rules) -> Standing:
    if rules.has_invitations:
        newcomers = {
            update.admission.author: update.author
            for update in updates
            if update.admission and update.author not in standing.holders
        }
        if newcomers:
            standing = replace(standing, members=(*standing.members, *sorted(newcomers.items())))
    if orders := [order for update in updates for order in update.orders]:
        standing = after_orders(standing, orders, round_, rules)
    if carriers := [update for update in updates if update.buffers]:
        newest = max(carriers, key=lambda update: (update.slot, update.tokens, update.id))
        standing = replace(standing, buffers=newest.buffers)
    return _after_findings(standing, updates, round_, rules)
