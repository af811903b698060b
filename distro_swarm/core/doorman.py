"""Acts on the gate's verdicts about links that already exist, and about this node itself."""

from collections.abc import Callable

from ..net.neighbours import Neighbours
from ..protocol.admission import Pass
from ..protocol.manifest import Rules
from .gate import Gate

NOTICE_SECONDS = 2.0


class Doorman:
    """An objection must last a while: it may be undone, and the node should get to read why it must go."""

    def __init__(
        self, rules: Rules, gate: Gate, neighbours: Neighbours, me: bytes, admission: Pass | None
    ) -> None:
        self._rules, self._gate, self._neighbours = rules, gate, neighbours
        self._me, self._admission = me, admission
        self._since: dict[bytes, float] = {}
        self.own_objection: str | None = None
        self.refusers: set[bytes] = set()  # since any node last took a link

    def is_turned_away(self, refuser: bytes, *, is_seed: bool) -> bool:
        """It takes the word of an address that the user gave, or of more members than can be faulty."""
        if self._rules.invite_only:
            self.refusers.add(refuser)
        return not self._neighbours.heads() and (is_seed or len(self.refusers) > self._rules.faults)

    def tick(self, now: float, expel: Callable[[bytes, str], None]) -> None:
        """`expel` may be called with this node's own key."""
        links = self._neighbours.by_key if self._rules.invite_only else {}
        passes = {key: link.admission for key, link in links.items()} | {self._me: self._admission}
        found = {key: why for key, one in passes.items() if (why := self._gate.objection(key, one))}
        self._since = {key: self._since.get(key, now) for key in found}
        self.own_objection = found.get(self._me)
        for key, why in found.items():
            if now - self._since[key] >= max(NOTICE_SECONDS, 2 * self._rules.grace_seconds):
                expel(key, why)
