"""How fast one neighbour may make this node work. Beyond that, its link is simply read more slowly."""

from ..protocol import messages

COST_PER_SECOND = 2_000  # a unit is about a small message
BURST_SECONDS = 2.0


def cost_of(message: messages.Message) -> float:
    match message:
        case messages.Data() | messages.Missing():
            return 0.1  # asked for, or else the end of the link
        case messages.Have(ids) | messages.Want(ids):
            return 1 + len(ids) / 4
        case (
            messages.Contacts(items)
            | messages.Statuses(items)
            | messages.Orders(items)
            | messages.Seals(items)
        ):
            return 4 + 4 * len(items)  # a signature each
        case messages.GetSeals() | messages.GetStatuses():
            return 20
        case messages.GetCheckpoint() | messages.Offer():
            return 1_000
    return 1


class RateLimit:
    def __init__(self) -> None:
        self._paid_until = -float("inf")

    def delay_after(self, message: messages.Message, now: float) -> float:
        self._paid_until = max(self._paid_until, now - BURST_SECONDS) + cost_of(message) / COST_PER_SECOND
        return max(0.0, self._paid_until - now)
