"""Real peers: a run gets 100 times its rate, diverges, and is rolled back, against one that is left alone.

Meanwhile one peer is killed, one joins, and the host goes offline straight after its orders.
"""

import argparse
import tempfile

from distro_swarm.store.home import open_home
from distro_swarm.store.issuer import heard_orders
from tests.harness import BOOTSTRAP, Swarm, agreed_round, until

RATE = 3e-3


def _start(swarm, run_file, name):
    host = swarm.host(run_file, name=name)
    return host, [swarm.peer(f"{name}-{number}", host.address) for number in range(3)]


def _has_heard(peer, number):
    with open_home(peer.home, writing=False) as home:
        return any(order.sequence == number for order in heard_orders(home.log))


def disturbed(swarm, run_file, rounds, back_to):
    """Returns the peers, once they have had `rounds` good rounds."""
    host, peers = _start(swarm, run_file, "disturbed")

    def order(*words, wait=0):
        flags = ("--home", host.home, "--json", "--wait", wait)
        return swarm.command(*words, *flags, module=BOOTSTRAP).wait_for("order")

    host.wait_for_round(back_to + 3)
    order("set", f"optimizer.lr={100 * RATE}")
    assert "distro-bootstrap rollback" in host.wait_for("notice", kind="loss_spike")["message"]
    peers.pop().kill()
    paused_at = order("pause", wait=60)["round"]  # so that the length below is exact
    order("set", f"optimizer.lr={RATE}")
    order("rollback", back_to)
    order("extend", paused_at + 4 - back_to)
    number = order("resume")["number"]
    until(lambda: _has_heard(peers[0], number), "the last order to leave the host")
    host.kill()
    peers.append(swarm.peer("late", peers[0].address))
    agreed_round(peers, after=paused_at)
    assert len({peer.finish(timeout=3_600) for peer in peers}) == 1
    [back] = swarm.command("verify", "--home", peers[0].home, "--json").wait_for("verified")["rollbacks"]
    assert back["to"] == back_to and abs(peers[0].round - back["round"] + back_to - rounds) <= 3
    return peers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=400)
    parser.add_argument("--back-to", type=int, default=60, help="a multiple of 20, in the run's first half")
    args = parser.parse_args()
    run_file = (
        f'[run]\nrounds = {args.rounds}\n[model]\npreset = "tiny"\nwidth = 64\nfeed_forward = 192\n'
        "[swarm]\nmin_peers = 3\ncheckpoint_every = 20\n"
    )
    losses = {}
    with tempfile.TemporaryDirectory() as folder, Swarm(folder) as swarm:
        runs = {"rolled back": disturbed(swarm, run_file, args.rounds, args.back_to)}
        runs["undisturbed"] = _start(swarm, run_file, "undisturbed")[1]
        for name, (peer, *_) in runs.items():
            peer.finish(timeout=3_600)
            losses[name] = swarm.command("eval", "--home", peer.home, "--json", "--limit", 2_048).wait_for(
                "evaluated"
            )["loss"]
            worst = max(done["loss"] for done in list(peer.chain().values())[args.back_to :])
            print(
                f"{name}: held-out loss {losses[name]:.4f} after {peer.round} rounds; worst loss {worst:.2f}"
            )
    print(f"rolled back / undisturbed: {losses['rolled back'] / losses['undisturbed']:.4f}")


if __name__ == "__main__":
    main()
