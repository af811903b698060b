"""The host's recent orders. Every node passes them on and keeps them, so the host need not stay up."""

from collections.abc import Iterable
from itertools import count, takewhile

from ..ledger.chain import check_order
from ..protocol.changes import Successor
from ..protocol.codec import pack
from ..protocol.limits import MAX_ORDERS_PER_MESSAGE, MAX_ORDERS_PER_UPDATE
from ..protocol.messages import Orders
from ..protocol.standing import Order, Standing
from ..store.issuer import heard_orders
from .context import Context


class OrderBook:
    def __init__(self, context: Context) -> None:
        self._manifest, self._log, self._neighbours = context.manifest, context.log, context.neighbours
        self._known = {order.sequence: order for order in heard_orders(self._log)}

    @property
    def recent(self) -> tuple[Order, ...]:
        return tuple(self._known.values())

    def learn(self, orders: Iterable[Order], standing: Standing) -> None:
        """Keeps those around the chain's own count: a reorganisation may need the last few again."""
        lowest = max(0, standing.orders - MAX_ORDERS_PER_MESSAGE // 2)
        wanted = range(lowest + 1, lowest + 1 + MAX_ORDERS_PER_MESSAGE)
        new = {
            one.sequence: one for one in orders if one.sequence in wanted and one.sequence not in self._known
        }
        for order in new.values():
            check_order(order, self._manifest)
        if new:
            self._known = {at: order for at, order in sorted((self._known | new).items()) if at in wanted}
            self._log.set_fact("orders", pack(Orders(self.recent)))
            self._neighbours.broadcast(Orders(tuple(new.values())))

    def unapplied(self, standing: Standing) -> tuple[Order, ...]:
        if standing.orders + 1 not in self._known:
            return ()
        sequences = takewhile(self._known.__contains__, count(standing.orders + 1))
        return tuple(self._known[sequence] for sequence in sequences)[:MAX_ORDERS_PER_UPDATE]

    @property
    def successor(self) -> Successor | None:
        """It counts as soon as it is heard, since a finished run has no round to include it."""
        return next((order.successor for order in reversed(self._known.values()) if order.successor), None)

    def revokes(self, *keys: bytes) -> bool:
        return any(order.kind == "revoke" and order.target in keys for order in self._known.values())
