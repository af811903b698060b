"""Who is a member of a run that admits by work, and what each one weighs.

Weight is linear in work, so splitting a machine into several identities gains nothing.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence

from msgspec.structs import replace

from ..protocol.limits import MAX_APPROVALS, MAX_MEMBERS
from ..protocol.manifest import Rules
from ..protocol.records import Update
from ..protocol.standing import Standing
from ..protocol.work import Approval, Member
from .votes import Votes

FADING_ROUNDS = 32  # each round takes this part off every weight
MOST_GROWTH = 2  # an update counts for at most this many times its author's usual work
LAPSE_ROUNDS = 32  # with no update; then a member must apply again
APPROVAL_ROUNDS = 128
APPROVALS_PER_MEMBER = 8
RECENT_SHARE = 4  # recent arrivals together may have one part in this many


def _worked(
    standing: Standing,
    tokens: Mapping[bytes, list[int]],
    unchecked: Container[bytes],
    round_: int,
    rules: Rules,
) -> dict[bytes, Member]:
    invited = (Member(key, 0, 0, round_) for key in tokens if key in standing.holders)
    members = {one.key: one for one in (*invited, *standing.workers)}
    for key, one in members.items():
        weight, counts = one.weight - -(-one.weight // FADING_ROUNDS), tokens.get(key)
        if counts:
            rounds = min(round_ - one.last_round, rules.staleness)
            most = MOST_GROWTH * one.weight * rounds // FADING_ROUNDS // len(counts)
            allowance = 1 if key in unchecked else max(counts) if key in standing.holders else max(1, most)
            weight += sum(min(count, allowance) for count in counts)
            one = replace(one, last_round=round_, allowance=allowance)
        members[key] = replace(one, weight=min(max(weight, 1), 2**50))
    return {
        key: one
        for key, one in members.items()
        if round_ - one.last_round <= LAPSE_ROUNDS and key not in standing.bar_on
    }


def _live_approvals(standing: Standing, updates: Sequence[Update], round_: int) -> list[Approval]:
    """The newest first."""
    new = (Approval(update.author, vouch, round_) for update in updates for vouch in update.vouches)
    live: dict[tuple[bytes, bytes], Approval] = {}
    made: Counter[bytes] = Counter()
    for one in reversed((*standing.approvals, *new)):
        applicant, workers = one.vouch.applicant, standing.worker_by_key
        is_open = applicant not in workers and applicant not in standing.bar_on
        is_live = round_ - one.round < APPROVAL_ROUNDS and one.member in workers
        if (
            is_open
            and is_live
            and made[one.member] < APPROVALS_PER_MEMBER
            and (one.member, applicant) not in live
        ):
            live[one.member, applicant] = one
            made[one.member] += 1
    return sorted(live.values(), key=lambda one: -standing.worker_by_key[one.member].weight)[:MAX_APPROVALS]


def _granted(approvals: Sequence[Approval], votes: Votes) -> int:
    """The median by weight, which faulty members cannot move beyond what an honest one said. 0 if too few."""
    total = votes.of(one.member for one in approvals)
    if total <= votes.too_few_to_judge:
        return 0
    said = sorted((one.vouch.tokens, one.member) for one in approvals)
    return int(votes.quantile(total // 2, ((member, tokens) for tokens, member in said)))


def after_work(
    standing: Standing,
    updates: Sequence[Update],
    tokens: Sequence[int],
    unchecked: Container[bytes],
    round_: int,
    rules: Rules,
) -> Standing:
    """`tokens` are the updates' own. The `unchecked` authors have one whose base is not in the chain."""
    by_author = defaultdict(list)
    for update, count in zip(updates, tokens, strict=True):
        by_author[update.author].append(count)
    members = _worked(standing, by_author, unchecked, round_, rules)
    standing = replace(standing, workers=tuple(members.values()))
    approvals = [] if standing.settings.is_closed else _live_approvals(standing, updates, round_)
    cases, votes = defaultdict(list), Votes(standing, rules)
    for one in approvals:
        cases[one.vouch.applicant].append(one)
    recent = sum(one.weight for one in members.values() if round_ - FADING_ROUNDS < one.admitted > 0)
    for key in sorted(cases, key=lambda key: (min(one.round for one in cases[key]), key)):
        weight = min(_granted(cases[key], votes), max(1, standing.total_weight // RECENT_SHARE))
        if weight and (not recent or recent + weight <= standing.total_weight // RECENT_SHARE):
            members[key], recent = Member(key, weight, round_, round_), recent + weight
    heaviest = sorted(members.values(), key=lambda one: (-one.weight, one.key))[:MAX_MEMBERS]
    waiting = sorted(
        (one for one in approvals if one.vouch.applicant not in members), key=lambda one: one.round
    )
    return replace(standing, workers=tuple(heaviest), approvals=tuple(waiting))


def approval_of(standing: Standing, applicant: bytes, rules: Rules) -> float:
    """From 0 to 1: how near it is to having enough members' word."""
    votes = Votes(standing, rules)
    given = votes.of(one.member for one in standing.approvals if one.vouch.applicant == applicant)
    return min(1.0, given / (votes.too_few_to_judge + 1))
