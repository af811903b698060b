import time

from hivemind.dht.routing import DHTID
from hivemind.dht.validation import DHTRecord
from hivemind.utils import MSGPackSerializer

from distro_swarm.protocol.messages import Contact, Listing
from distro_swarm.transport.hivemind_directory import ListingValidator, _key
from tests.ledger.builders import A, B

RUN = b"r" * 32


def record(*, signer=A, place=A, run=RUN, renewed=0, subkey=None, value=None, lifetime=900):
    listing = signer.sign(Listing(A.sign(Contact(run, 1, "", "trainer", ())), int(time.time()) + lifetime))
    return DHTRecord(
        DHTID.generate(source=_key(RUN, place.key[0])).to_bytes(),
        MSGPackSerializer.dumps(place.key) if subkey is None else subkey,
        MSGPackSerializer.dumps(listing.encode()) if value is None else value,
        float(listing.expires + renewed),
    )


def test_only_its_author_can_write_or_renew_a_listing():
    validate = ListingValidator(RUN).validate

    assert validate(record())
    for bad in (
        record(signer=B),
        record(place=B),
        record(run=bytes(32)),
        record(renewed=60),
        record(lifetime=10**7),
        record(subkey=b""),
        record(value=b"\xc1"),
        record(value=MSGPackSerializer.dumps({"a": 1})),
        record(value=MSGPackSerializer.dumps(7)),
    ):
        assert not validate(bad)
