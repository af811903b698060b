"""Who may have a link. In an invite-only run, a link is all it takes to get the weights and the data."""

from ..ledger.ledger import Ledger
from ..ledger.standing import bar_against
from ..net.neighbours import Neighbours
from ..net.orders import OrderBook
from ..protocol.admission import Pass
from ..protocol.manifest import Manifest

_USED = "has an invitation that another identity has already used"


class Gate:
    """Its reasons complete "This node …"."""

    def __init__(self, manifest: Manifest, ledger: Ledger, orders: OrderBook, neighbours: Neighbours) -> None:
        self._manifest, self._ledger, self._orders, self._neighbours = manifest, ledger, orders, neighbours

    def objection(self, peer: bytes, admission: Pass | None, *, is_visit: bool = False) -> str | None:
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
        if not self._manifest.rules.invite_only:
            return None  # an excluded peer may stay and watch: it could come back under a new key anyway
        if admission is None:
            return "has no invitation, and the run is invite-only"
        if not admission.is_for(peer, self._manifest):
            return "has an invitation that is not for this run"
        rivals = (link.admission for key, link in self._neighbours.by_key.items() if key != peer)
        is_bound = peer in self._ledger.head.standing.holders
        if not (is_visit or is_bound) and any(rival and rival.author == admission.author for rival in rivals):
            return _USED
        return self.objection(peer, admission, is_visit=is_visit)
