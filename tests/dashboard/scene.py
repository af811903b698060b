"""A real core and observer, with a made-up swarm and clock: no sockets, signatures or model."""

import asyncio
import math
import threading
from contextlib import contextmanager
from random import Random

from msgspec.structs import replace

from distro_swarm.core.config import Config
from distro_swarm.core.core import Core
from distro_swarm.dashboard.observer.history import History, RoundRecord
from distro_swarm.dashboard.observer.observer import Observer
from distro_swarm.dashboard.observer.snapshot import Snapshot
from distro_swarm.dashboard.server import Server
from distro_swarm.ledger.chain import block_at, extend, genesis
from distro_swarm.net.link_scheduler import LinkScheduler
from distro_swarm.net.neighbours import Neighbour
from distro_swarm.protocol.address import Address, Endpoint
from distro_swarm.protocol.codec import digest
from distro_swarm.protocol.identity import peer_id
from distro_swarm.protocol.records import Checkpoint, Credit, PastSeal, Seal, Totals, Update, piece_hashes
from distro_swarm.protocol.standing import Order
from distro_swarm.protocol.status import LINK_PREFIX_BYTES, Status
from distro_swarm.store.blobs import BlobStore
from distro_swarm.store.log import Log
from tests.ledger.builders import A, Run

EPOCH = 1_800_000_000
OWN_HOST = "203.0.113.7"


def keys(count):
    return [digest(b"peer %d" % number) for number in range(count)]


class Scene:
    def __init__(self, folder, *, trains=False, seeds=(), sink=None, **rules):
        self.folder, self.sink, self.now = folder, sink, 100.0
        self.manifest = replace(Run(**{"rounds": 1000} | rules).manifest, parameters=10**6, payload_bytes=300)
        self.rules, self.config = self.manifest.rules, Config(trains, "hub", seeds)
        self.log = Log(":memory:")
        self.log.start(genesis(self.manifest))
        self.start()

    def start(self):
        """Or restart, with the same log and history."""
        blobs = BlobStore(self.folder / "blobs")
        self.core = Core(self.manifest, A, self.log, blobs, self.config, Random(0), self.now)
        self.history = History(self.folder / "history.db")
        self.observer = Observer(
            self.core.view(),
            self.log,
            self.history,
            self.now,
            [self.sink] if self.sink else [],
            lambda: EPOCH + self.now,
        )

    def stop(self):
        self.observer.follow_swarm(self.core.view(), self.now, is_last=True)
        self.history.close()

    @property
    def head(self):
        return self.core._ledger.head

    def block(self, parent, authors, *, loss=2.0, tokens=10, states=None, orders=()):
        pieces = piece_hashes(b"payload")
        fields = {
            "run": self.manifest.id,
            "base": parent.id,
            "slot": parent.round + 1,
            "checkpoint": bytes(32),
        }
        fields |= {"tokens": tokens, "loss": loss, "size": 7, "pieces": pieces, "orders": orders}
        updates = [Update(state=(states or {}).get(one, parent.id), author=one, **fields) for one in authors]
        updates.sort(key=lambda update: update.id)
        for update in updates:
            self.log.put_update(update, b"payload")
        block = extend(parent, Seal(parent.id, tuple(update.id for update in updates)), updates, self.rules)
        return self.core._ledger.tree.add(block, self.now)

    def switch(self, tip, *, watched=True):
        tree = self.core._ledger.tree
        switch = tree.switch(tree.add(tip, self.now), "test", self.now)
        self.log.follow(switch, ())
        if watched:
            self.observer.on_switch(self.core.view(), switch, self.now)

    def grow(self, count, authors, *, seconds=2.0, watched=True, **fields):
        for _ in range(count):
            self.now += seconds
            self.switch(self.block(self.head, authors, **fields), watched=watched)

    def order(self, kind, **fields):
        """The node hears of it, and no update carries it yet."""
        order = A.sign(Order(self.manifest.id, len(self.core.view().orders) + 1, kind, **fields))
        self.core._orders.learn([order], self.head.standing)
        return order

    def obey(self, authors, kind, **fields):
        self.grow(1, authors, orders=(self.order(kind, **fields),))

    def jump(self, round_, tokens_by_author):
        past = range(round_ - self.rules.staleness + 1, round_ + 1)
        recent = tuple(PastSeal(digest(b"seal %d" % number), ()) for number in past)
        credits = tuple(
            Credit(key, tokens, round_, round_) for key, tokens in sorted(tokens_by_author.items())
        )
        totals = Totals(round_, round_ * len(credits), sum(tokens_by_author.values()))
        self.switch(block_at(Checkpoint(self.manifest.id, round_, totals, bytes(32), recent, credits)))

    def say(self, author, name="", activity="training", *, links=(), **fields):
        usual = {"run": self.manifest.id, "sequence": (1, 1), "role": "trainer", "device": "cpu"}
        usual |= {"round": self.head.round, "seal": self.head.id, "state": self.head.id, "joules": None}
        usual |= {"tokens_per_second": 5.0, "sent": 0, "received": 0, "held_out": None}
        prefixes = b"".join(key[:LINK_PREFIX_BYTES] for key in links)
        status = Status(name=name, activity=activity, links=prefixes, author=author, **usual | fields)
        self.core._statuses.note(status, self.now)

    def link(self, key):
        self.core._neighbours.by_key[key] = Neighbour(True, self.now, self.now)

    def unlink(self, key):
        del self.core._neighbours.by_key[key]

    def poll(self):
        while not self.observer.follow_chain(self.core.view()):
            pass
        self.observer.follow_swarm(self.core.view(), self.now)

    def snapshot(self, *source):
        self.poll()
        addresses = [Address(Endpoint(OWN_HOST, 31337), A.key)]
        return Snapshot(self.core.view(), self.observer, LinkScheduler(), addresses, self.now, *source)

    def stats(self, after=0.0):
        self.now += after
        return self.snapshot().stats

    def peer(self, key, after=0.0):
        return next(peer for peer in self.stats(after).peers if peer.id == peer_id(key))

    def crowd(self, peers, rounds):
        """As if that many peers had trained for that many rounds; the last few are whole blocks."""
        random, authors, start = Random(0), keys(peers), rounds - 8
        speeds = {author: random.randrange(10, 100) for author in authors}
        self.jump(start, {key: speed * start for key, speed in speeds.items()})
        with self.history.transaction():
            for number in range(1, start + 1):
                loss = 2 + 6 / math.sqrt(1 + 40 * number / rounds) + random.gauss(0, 0.02)
                seconds = random.uniform(1.8, 2.4)
                self.history.add_round(RoundRecord(number, self.head.id, loss, peers, 50 * peers, seconds))
                self.history.mark_credit(number, ((key, speeds[key] * number) for key in authors))
                if number % 100 == 0:
                    self.history.add_held_out(number, loss + 0.1, peers)
        for step in range(8):
            self.grow(1, authors, loss=2.94, tokens=50)
            for number, author in enumerate(authors):
                traffic = {
                    "sent": 400 * step,
                    "received": 420 * step,
                    "tokens_per_second": speeds[author] / 2,
                }
                self.say(author, f"peer-{number}", links=random.sample(authors, min(peers, 8)), **traffic)
            self.poll()


class Still:
    """A source that shows whichever snapshot it was last given."""

    def __init__(self, snapshot, *detailed):
        self.show(snapshot, *detailed)

    def show(self, snapshot, *detailed):
        self._stats, self._details = snapshot.stats, {key: snapshot.detail(key) for key in detailed}

    def stats(self):
        return self._stats

    def detail(self, key):
        return self._details.get(key)


@contextmanager
def serving(source, port=0):
    loop, server = asyncio.new_event_loop(), Server(source)
    bound = loop.run_until_complete(server.start([Endpoint("127.0.0.1", port)]))
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield f"http://{bound}"
    finally:
        asyncio.run_coroutine_threadsafe(server.close(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
