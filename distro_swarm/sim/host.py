"""A simulated host that gives every kind of order at random."""

from random import Random

from ..ledger.standing import last_round
from ..protocol.changes import Reschedule, Rollback, Settings, Successor
from ..store.kept import kept_checkpoints
from .machine import Machine
from .world import World

MOST_ORDERS = 12


def give_an_order(world: World, host: Machine, random: Random) -> None:
    """Only while its node runs, as the real commands leave their orders for the node."""
    if not host.core or host.paused is not None or world.orders >= MOST_ORDERS:
        return
    view = host.core.view()
    kind = random.choice(["set", "set", "rollback", "rollback", "add-data", "extend", "pause", "other"])
    world.trace(host, f"ORDER {world.orders + 1} {kind}")
    if kind == "set":
        shape = Reschedule(random.choice(["default", "constant", "decay"]), factor=random.choice([0.0, 1.0]))
        world.order("set", settings=_settings(world, random), reschedule=random.choice([None, shape]))
    elif kind == "rollback" and (kept := kept_checkpoints(host.log, host.blobs)):
        one = random.choice(kept)
        world.order("rollback", rollback=Rollback(one.round, one.seal, one.weights))
    elif kind == "add-data":
        world.order("add-data", source=world.source(random.choice("abc"), 500, host.blobs, world.orders))
    elif kind == "extend":
        last = last_round(view.head.standing, view.manifest.rules)
        world.order("extend", last + random.randint(1, 4), reschedule=Reschedule())
    elif kind == "pause":
        world.order("pause")
        world.order("resume")
    else:
        world.order("revoke", target=random.randbytes(32))
        world.order("successor", successor=Successor(random.randbytes(32), ""))


def _settings(world: World, random: Random) -> Settings:
    return random.choice(
        [
            Settings(lr=random.uniform(0.1, 1), weight_decay=random.random()),
            Settings(round_seconds=4.0, grace_seconds=2.5, patience_seconds=14.0),
            Settings(checkpoint_every=random.choice([2, 3, 7, 12])),
            Settings(token_cap=random.choice([512, 2_048]), batch_tokens=random.choice([0, 1_500])),
            Settings(payload_bytes=world.manifest.payload_bytes // random.choice([1, 2]), round_payloads=2),
            Settings(weights=(("data", random.uniform(0.1, 2)),)),
        ]
    )
