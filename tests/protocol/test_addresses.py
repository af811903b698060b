import pytest

from distro_swarm.protocol.address import Address, Endpoint, decode_address, parse_addresses, parse_endpoint
from distro_swarm.protocol.errors import UserError
from distro_swarm.transport.listen import Placement
from tests.ledger.builders import A, B

CLEAN = f"/ip4/203.0.113.7/tcp/31337/p2p/{A.peer_id}"


@pytest.mark.parametrize(
    "words",
    [
        [f'"{CLEAN}"'],
        [f"“{CLEAN}”."],
        [f"<{CLEAN}>"],
        [f"\ufeff {CLEAN}\r\n"],
        [CLEAN[:30], CLEAN[30:]],
        [f"{CLEAN[:50]}\\\n  {CLEAN[50:]}"],
        [CLEAN.replace("/ip4/", "/ip/")],
        [CLEAN.replace("/ip4/", "/IPv4/").replace("tcp", "TCP")],
        [CLEAN.replace("/ip4/", "/dns/")],
        [f"$ distro-peer join {CLEAN}"],
        [CLEAN[1:] + "/"],
        [CLEAN, CLEAN],
    ],
)
def test_pasted_forms_give_the_clean_address(words):
    assert list(map(str, parse_addresses(words))) == [CLEAN]


def test_several_kinds_of_address():
    texts = [
        f"/ip6/2001:db8::1/tcp/1/p2p/{A.peer_id}",
        f"/dns/example.org/tcp/2/p2p/{B.peer_id}",
        f"{CLEAN}/p2p-circuit/p2p/{B.peer_id}",
    ]
    assert list(map(str, parse_addresses([", ".join(texts)]))) == texts


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN[:-3], "cut short"),
        (CLEAN.replace("31337", "99999"), "port"),
        (CLEAN.replace("203.0.113.7", "203.0.113"), "neither an IP address"),
        (CLEAN.replace("203.0.113.7", "0.0.0.0"), "every interface"),
        (CLEAN.replace("tcp", "udp"), "only /tcp/"),
        ("/ip4/203.0.113.7/tcp/31337", "does not end"),
        ("", "does not start"),
        ("x" * 10**6, "too much text"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_address_is_explained(text, cause):
    with pytest.raises(UserError, match=cause):
        parse_addresses([text])


def test_endpoints():
    assert parse_endpoint("[::1]:0", "--listen") == Endpoint("::1", 0)
    assert parse_endpoint(":80", "--listen") == Endpoint("0.0.0.0", 80)
    with pytest.raises(UserError, match="--listen '31337' is not HOST:PORT"):
        parse_endpoint("31337", "--listen")


def test_a_node_on_loopback_stays_there_and_others_stay_off_it():
    local, public = Placement(Endpoint("127.0.0.1", 1)), Placement(Endpoint("0.0.0.0", 1))
    verdicts = {
        host: (local.may_dial(Endpoint(host, 1)), public.may_dial(Endpoint(host, 1)))
        for host in ("127.0.0.1", "203.0.113.7", "fe80::1", "::ffff:127.0.0.1")
    }

    assert list(verdicts.values()) == [(True, False), (False, True), (False, False), (False, False)]
    assert (local.maps_port, public.maps_port) == (False, True)


def test_the_announced_address_comes_first_and_loopback_last():
    announced = Endpoint("example.org", 5)
    addresses = [Address(Endpoint(host, 1), B.key) for host in ("127.0.0.1", "192.168.1.2")]
    addresses += [decode_address(f"{CLEAN}/p2p-circuit/p2p/{B.peer_id}"), Address(announced, B.key)]

    assert Placement(Endpoint("0.0.0.0", 1), (announced,)).ranked(addresses) == addresses[::-1]
