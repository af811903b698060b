"""A run and its records, for tests that need no model."""

from distro_swarm.ledger.chain import block_at, extend, genesis
from distro_swarm.protocol.codec import digest
from distro_swarm.protocol.identity import Identity
from distro_swarm.protocol.manifest import Manifest, Rules
from distro_swarm.protocol.records import Seal, Update, piece_hashes

PEERS = [Identity(bytes([number]) * 32) for number in range(1, 7)]
A, B, C, D, E, F = PEERS


class Run:
    def __init__(self, **rules):
        settings = {
            "rounds": 50,
            "round_seconds": 4.0,
            "token_cap": 100,
            "grace_seconds": 1.0,
            "patience_seconds": 20.0,
        }
        self.rules = Rules(**settings | {"staleness": 4, "checkpoint_every": 5} | rules)
        self.manifest = A.sign(
            Manifest("test", bytes(32), self.rules, {}, {}, 1000, 200_000, digest(b"w"), (), ())
        )
        self.genesis = block_at(genesis(self.manifest))
        self.payloads = {}

    def update(
        self, author, base, ahead=1, *, payload=b"payload", tokens=10, state=bytes(32), checkpoint=bytes(32)
    ):
        fields = (tokens, 1.5, state, checkpoint, len(payload), piece_hashes(payload))
        update = author.sign(Update(self.manifest.id, base.id, base.round + ahead, *fields))
        self.payloads[update.id] = payload
        return update

    def block(self, parent, *updates):
        ordered = sorted(updates, key=lambda update: update.id)
        return extend(
            parent, A.sign(Seal(parent.id, tuple(update.id for update in ordered))), ordered, self.rules
        )

    def grow(self, parent, count, *authors, **fields):
        blocks = [parent]
        for _ in range(count):
            blocks.append(
                self.block(blocks[-1], *(self.update(one, blocks[-1], **fields) for one in authors))
            )
        return blocks[1:]
