"""Members that break the protocol, each in one way."""

from ..net.neighbours import Answer, Send
from ..node.core import Action
from ..protocol.messages import Want
from ..protocol.reports import Published
from .machine import Machine


class Withholder(Machine):
    """Announces and seals its own updates, and never hands them over."""

    is_honest = False

    def perform(self, action: Action) -> None:
        assert self.core is not None
        ledger = self.core.ledger
        if isinstance(action, Published):
            ledger.note_spread(bytes.fromhex(action.update), self.now)
        elif isinstance(action, Send) and isinstance(action.item, Answer):
            want, held = action.item.want, ledger.pool.updates
            ids = [
                id_
                for id_ in want.ids
                if want.blob or (id_ in held and held[id_].author != self.identity.key)
            ]
            action = Send(action.peer, Answer(Want(tuple(ids), want.blob)))
        super().perform(action)
