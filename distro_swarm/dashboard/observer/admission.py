"""Who is on probation, under audit or excluded."""

from collections import defaultdict

from ...core.view import View
from ...ledger.membership import approval_of
from ...ledger.votes import Votes
from ...protocol.identity import peer_id
from .. import stats

MOST_LISTED = 16


def admission_of(view: View) -> stats.Admission | None:
    standing, rules = view.head.standing, view.manifest.rules
    if not rules.audits:
        return None
    votes, accusations = Votes(standing, rules), defaultdict(list)
    for one in standing.accusations:
        accusations[one.finding.accused].append(one)
    suspects = [
        stats.Suspect(
            peer_id(key),
            found[-1].finding.offence,
            len(found),
            min(1.0, votes.of(one.accuser for one in found) / (votes.too_few_to_judge + 1)),
        )
        for key, found in accusations.items()
    ]
    waiting = dict.fromkeys([*view.applicants, *(one.vouch.applicant for one in standing.approvals)])
    is_closed = rules.invite_only or standing.settings.is_closed
    return stats.Admission(
        "invite" if is_closed else "work" if rules.by_work else "open",
        len(standing.workers) if rules.by_work else None,
        [
            stats.Applicant(peer_id(key), approval_of(standing, key, rules))
            for key in list(waiting)[:MOST_LISTED]
        ],
        sorted(suspects, key=lambda one: -one.share)[:MOST_LISTED],
        sum(bar.reason != "revoked" for bar in standing.bars),
    )
