"""`verify` beside a running node neither holds up its log nor trips over a cut."""

import sqlite3
from contextlib import closing

from distro_swarm.node.replay import verify
from distro_swarm.store.home import Home


def test_it_holds_no_transaction_while_it_applies_a_round(home):
    blocked = []

    def progress(*_):
        with closing(sqlite3.connect(home / "log.db", timeout=0, isolation_level=None)) as node:
            node.execute("REPLACE INTO facts VALUES ('note', randomblob(8))")
            blocked.append(node.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0])

    assert verify(home, "cpu", progress).round == 10
    assert blocked == [0] * 10


def test_it_starts_again_if_the_node_cuts_the_log_under_it(home):
    def progress(_, done, total):
        if (done, total) == (2, 10):
            with closing(Home(home)) as node:
                node.log.trim(node.log.checkpoints()[-1].checkpoint, ())

    verified = verify(home, "cpu", progress)

    assert (verified.start, verified.round) == (10, 10)
