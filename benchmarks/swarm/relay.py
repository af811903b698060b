"""Two homes behind routers and a port-forwarded host: a checkpoint must cross the relay at every start."""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from functools import partial

from distro_swarm.net.fetch.replies import Replies
from distro_swarm.protocol.messages import Missing
from tests import faults, netns
from tests.harness import Swarm, agreed_round, until

PORT = 31337
RUN = f"""[run]
rounds = 1000000
[data]
path = {json.dumps(os.__file__)}
[model]
preset = "tiny"
[swarm]
token_cap = 64
round_seconds = 5
patience_seconds = 20
"""


def withholding_chunks(flag):
    """Once that file exists, the host gives nobody a chunk, so weights and data must come from a home."""
    original = Replies.plain

    def plain(self, id_):
        return Missing(id_) if flag.exists() and self._blobs.has_chunk(id_) else original(self, id_)

    Replies.plain = plain
    faults.without_origins()


def advertised(peer):
    told = peer.events("notice", kind="address")
    return told[-1]["message"].split()[-1] if told else peer.address


class Start:
    def __init__(self, internet, swarm, round_seconds):
        self._internet, self._swarm, self._pace = internet, swarm, partial(faults.paced, round_seconds)
        self._at_host = internet.home_host(forwarded_port=PORT)
        announce, flag = f"{internet.addresses[self._at_host]}:{PORT}", swarm.folder / "withhold"
        withhold = partial(withholding_chunks, flag)
        host = swarm.host(RUN, "--announce", announce, namespace=self._at_host, prepare=withhold)
        self._relay = f"{host.address}/p2p-circuit/"
        self.checkpoint_bytes = 3 * host.wait_for("joined")["parameters"]  # at least, once it is packed
        self.peers = []
        self._join("cone", host.address)
        flag.touch()

    def _join(self, name, address):
        home = self._internet.home_host(symmetric=name == "symmetric")
        self.peers.append(peer := self._swarm.peer(name, address, namespace=home, prepare=self._pace))
        peer.wait_for("published")

    def join_through(self, peer, name):
        """Returns the seconds until the joiner's first update."""
        until(lambda: advertised(peer).startswith(self._relay), lambda: f"a relay for {peer.story()}")
        before, started = self._internet.received(self._at_host), time.monotonic()
        self._join(name, advertised(peer))
        seconds = time.monotonic() - started
        assert self._internet.received(self._at_host) - before > self.checkpoint_bytes
        agreed_round(self.peers)
        return seconds


def stay_reachable(start, minutes):
    homes = list(start.peers)
    until(lambda: all("p2p-circuit" in advertised(home) for home in homes), "the relay addresses")
    changes = [home.events("notice", kind="address") for home in homes]
    time.sleep(60 * minutes)
    assert changes == [home.events("notice", kind="address") for home in homes], "a home lost its address"
    for home in homes:
        seconds = start.join_through(home, f"through-{home.home.name}")
        print(f"After {minutes:g} minutes: joined through {home.home.name} in {seconds:.1f} s", flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starts", type=int, default=20)
    parser.add_argument("--minutes", type=float, default=10, help="that the last start is kept; 0 for none")
    parser.add_argument("--round-seconds", type=float, default=1)
    args = parser.parse_args(argv)
    if reason := netns.why_unavailable():
        sys.exit(reason)
    times = []
    for number in range(1, args.starts + 1):
        with tempfile.TemporaryDirectory() as folder, netns.Internet() as internet, Swarm(folder) as swarm:
            start = Start(internet, swarm, args.round_seconds)
            times.append(start.join_through(start.peers[0], "symmetric"))
            print(
                f"Start {number}: {start.checkpoint_bytes:,} bytes or more crossed, in {times[-1]:.1f} s",
                flush=True,
            )
            if number == args.starts and args.minutes:
                stay_reachable(start, args.minutes)
    print(
        f"{len(times)} starts: a median of {statistics.median(times):.1f} s, and {max(times):.1f} s at most"
    )


if __name__ == "__main__":
    main()
