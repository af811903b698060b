"""A small internet of network namespaces, with no route out: a bridge, public hosts and home routers."""

import ctypes
import json
import os
import secrets
import shutil
import subprocess
from contextlib import contextmanager
from functools import cache
from pathlib import Path

WAN_PREFIX = "192.0.0."  # 192.0.0.64/27 is reserved, yet go-libp2p takes it for public
FIRST_HOST = 65


def _run(*command, text=None):
    return subprocess.run(command, input=text, check=True, capture_output=True, text=True).stdout


@cache
def why_unavailable():
    if not (hasattr(os, "geteuid") and os.geteuid() == 0 and shutil.which("ip") and shutil.which("nft")):
        return "network namespaces need root on Linux, with iproute2 and nftables"
    try:
        with Internet():
            return None
    except subprocess.CalledProcessError as error:
        return f"cannot make a network namespace: {error.stderr.strip()}"


@contextmanager
def entered(namespace):
    """This thread's new sockets and child processes are in the namespace."""

    def enter(file):
        if ctypes.CDLL(None).setns(file.fileno(), 0):
            raise OSError(f"cannot enter the namespace {file.name}")

    with Path("/proc/thread-self/ns/net").open() as outside, Path("/run/netns", namespace).open() as inside:
        enter(inside)
        try:
            yield
        finally:
            enter(outside)


class Internet:
    def __init__(self, *, is_large=False):
        """A large one has room for 180 hosts, on addresses that do not pass for public."""
        self._wan_prefix, self._wan_bits = ("10.77.0.", 24) if is_large else (WAN_PREFIX, 27)
        self._prefix = f"distro{secrets.token_hex(3)}"
        self._namespaces = []
        self.addresses = {}  # by namespace: its address on the WAN, or its router's

    def __enter__(self):
        self._wan = self._namespace()
        self._ip(self._wan, "link add wan type bridge", "link set wan up")
        return self

    def __exit__(self, *_):
        for namespace in self._namespaces:
            subprocess.run(["ip", "netns", "delete", namespace], check=False)

    def _namespace(self):
        name = f"{self._prefix}-{len(self._namespaces)}"
        _run("ip", "netns", "add", name)
        self._namespaces.append(name)
        self._ip(name, "link set lo up")
        return name

    @staticmethod
    def _ip(namespace, *commands):
        _run("ip", "-n", namespace, "-batch", "-", text="\n".join(commands))

    @staticmethod
    def inside(namespace, *command, text=None):
        return _run("ip", "netns", "exec", namespace, *command, text=text)

    def public_host(self):
        namespace, number = self._namespace(), FIRST_HOST + len(self.addresses)
        self.addresses[namespace] = f"{self._wan_prefix}{number}"
        self._ip(
            self._wan,
            f"link add p{number} type veth peer eth0 netns {namespace}",
            f"link set p{number} master wan up",
        )
        self._ip(
            namespace, f"addr add {self.addresses[namespace]}/{self._wan_bits} dev eth0", "link set eth0 up"
        )
        return namespace

    def shape(self, namespace, up, down):
        """Holds a public host to these rates, in bytes a second, with 100 ms or 16 packets of queue."""
        port = f"p{self.addresses[namespace].rpartition('.')[2]}"
        for where, device, rate in ((namespace, "eth0", up), (self._wan, port, down)):
            burst = max(3_200, int(rate / 100))
            limits = f"rate {int(8 * rate)}bit burst {burst} limit {max(24_000, int(rate / 10))}"
            # An empty queue first: a packet that is larger than the new burst would block it for good.
            for queue in ("pfifo", f"tbf {limits}"):
                self.inside(where, "tc", "qdisc", "replace", "dev", device, "root", *queue.split())

    def received(self, namespace):
        """Bytes that a host has received."""
        [link] = json.loads(self.inside(namespace, "ip", "-json", "-stats", "link", "show", "eth0"))
        return link["stats64"]["rx"]["bytes"]

    def home_host(self, *, symmetric=False, forwarded_port=None):
        """Every home uses the same private addresses, as real ones do."""
        router, namespace = self.public_host(), self._namespace()
        self._ip(
            router,
            f"link add lan type veth peer eth0 netns {namespace}",
            "addr add 192.168.1.1/24 dev lan",
            "link set lan up",
        )
        self._ip(
            namespace,
            "addr add 192.168.1.2/24 dev eth0",
            "link set eth0 up",
            "route add default via 192.168.1.1",
        )
        self.inside(router, "sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")
        forward = f"iifname eth0 tcp dport {forwarded_port} dnat to 192.168.1.2;" if forwarded_port else ""
        masquerade = "masquerade fully-random" if symmetric else "masquerade"
        rules = f"""table ip home {{
            chain leaving {{ type nat hook postrouting priority 100; oifname eth0 {masquerade}; }}
            chain arriving {{ type nat hook prerouting priority -100; {forward} }}
            chain router {{ type filter hook input priority 0; iifname eth0 drop; }}
        }}"""
        self.inside(router, "nft", "-f", "-", text=rules)
        self.addresses[namespace] = self.addresses[router]
        return namespace

    def split(self, one_side, other_side):
        """Packets between the two lists of public hosts vanish."""
        for side, others in ((one_side, other_side), (other_side, one_side)):
            blocked = ", ".join(self.addresses[other] for other in others)
            chain = f"chain cut {{ type filter hook input priority 0; ip saddr {{ {blocked} }} drop; }}"
            for namespace in side:
                self.inside(namespace, "nft", "-f", "-", text=f"table ip split {{\n{chain}\n}}")

    def heal(self, namespaces):
        for namespace in namespaces:
            self.inside(namespace, "nft", "delete", "table", "ip", "split")
