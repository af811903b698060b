"""A host that loses its log or comes back from a backup, with real processes."""

import os
import shutil

from tests import faults
from tests.harness import BOOTSTRAP, small_run


def test_a_new_peer_goes_on_from_a_host_that_lost_its_log_and_orders_outlast_a_backup(swarm, tmp_path):
    text = small_run(10**5, checkpoint_every=5)
    host = swarm.host(text)
    first = swarm.peer("first", host.address, prepare=faults.paced)
    host.wait_for_round(24)
    first.kill()
    host.kill()
    os.truncate(host.home / "log.db", 100)
    (host.home / "log.db-wal").unlink()
    assert "Move log.db* out" in swarm.host(text).refusal()
    for path in host.home.glob("log.db*"):
        path.unlink()
    backup = shutil.copytree(host.home, tmp_path / "backup")

    host = swarm.host(text)
    peer = swarm.peer("peer", host.address, prepare=faults.paced)
    assert peer.wait_for("round")["round"] > 10

    def order(*words):
        return swarm.command(*words, "--home", host.home, "--wait", 100, "--json", module=BOOTSTRAP)

    assert order("extend", 5).wait_for("order")["applied"]
    host.kill()
    shutil.rmtree(host.home)
    backup.rename(host.home)
    assert order("pause").wait_for("order", sequence=1)["applied"] is False
    host = swarm.host(None, "--join", peer.address)
    assert "Give the order again" in host.wait_for("notice", kind="order_not_applied")["message"]
    assert order("pause").wait_for("order", sequence=2)["applied"]
    peer.wait_for("notice", kind="run_paused")
