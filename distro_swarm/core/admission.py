"""Who may have a link. In an invite-only run, a link is all it takes to get the weights and the data."""

from ..ledger.standing import bar_against
from ..net.context import Context
from ..net.orders import OrderBook
from ..protocol.admission import Pass

NOTICE_SECONDS = 2.0
_USED = "has an invitation that another identity has already used"


class AdmissionControl:
    """Judges newcomers, neighbours and this node itself. Its reasons complete "This node …"."""

    def __init__(self, context: Context, own_pass: Pass | None, orders: OrderBook) -> None:
        self._manifest, self._rules, self._me = context.manifest, context.manifest.rules, context.identity.key
        self._ledger, self._neighbours = context.ledger, context.neighbours
        self._own_pass, self._orders = own_pass, orders
        self._objected_since: dict[bytes, float] = {}
        self.refusers: set[bytes] = set()  # since any node last took a link

    @property
    def is_welcome(self) -> bool:
        return self._me not in self._objected_since

    def _objection(self, peer: bytes, admission: Pass | None, *, is_visit: bool = False) -> str | None:
        """What the log and the orders hold against a node whose pass has been checked."""
        standing = self._ledger.head.standing
        if bar := bar_against(standing, peer, admission):
            return bar.describe()
        if self._orders.revokes(peer, admission.author if admission else peer):
            return "has been revoked by the host"
        if admission and not is_visit and standing.holder_of.get(admission.author, peer) != peer:
            return _USED
        return None

    def refusal(self, peer: bytes, admission: Pass | None, *, is_visit: bool = False) -> str | None:
        """A visit gets only the manifest and statuses, so any copy of a valid invitation will do."""
        if not (self._rules.invite_only or (self._rules.by_work and admission)):
            return None  # an excluded peer may stay and watch: it could come back under a new key anyway
        if admission is None:
            return "has no invitation, and the run is invite-only"
        if not admission.is_for(peer, self._manifest):
            return "has an invitation that is not for this run"
        rivals = (link.admission for key, link in self._neighbours.by_key.items() if key != peer)
        is_bound = peer in self._ledger.head.standing.holders
        if not (is_visit or is_bound) and any(rival and rival.author == admission.author for rival in rivals):
            return _USED
        return self._objection(peer, admission, is_visit=is_visit)

    def is_turned_away(self, refuser: bytes, *, is_seed: bool) -> bool:
        """It takes the word of an address that the user gave, or of more members than can be faulty."""
        if self._rules.invite_only:
            self.refusers.add(refuser)
        return not self._neighbours.heads() and (is_seed or len(self.refusers) > self._rules.faults)

    def review(self, now: float) -> dict[bytes, str]:
        """The nodes that must go, this one included, and why.

        An objection must last a while: it may be undone, and the node should get to read it.
        """
        links = self._neighbours.by_key.items()
        passes = {key: link.admission for key, link in links if link.admission} | {self._me: self._own_pass}
        found = {key: why for key, one in passes.items() if (why := self._objection(key, one))}
        self._objected_since = {key: self._objected_since.get(key, now) for key in found}
        notice = max(NOTICE_SECONDS, 2 * self._ledger.current.grace_seconds)
        return {key: why for key, why in found.items() if now - self._objected_since[key] >= notice}
