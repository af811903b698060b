"""A run's contacts in hivemind's DHT. It only finds peers; no round ever waits for it."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from hivemind.dht.node import DHTNode
from hivemind.dht.routing import DHTID
from hivemind.dht.validation import RecordValidatorBase
from hivemind.utils import MSGPackSerializer

from ..protocol.errors import FormatError
from ..protocol.identity import Identity
from ..protocol.limits import MAX_CONTACTS, MAX_HELLO_BYTES
from ..protocol.messages import Contact, Listing

KEYS = 8  # that a run's listings are spread over, so that no node holds them all
LIFETIME_SECONDS = 900  # far longer than clocks usually differ
PINGED = 3


def _key(run: bytes, number: int) -> str:
    return f"distro-swarm/{run.hex()}/{number % KEYS}"


class ListingValidator(RecordValidatorBase):  # type: ignore[misc]
    """Admits only a run's own listings, each in its author's place and with the expiry that was signed."""

    def __init__(self, run: bytes) -> None:
        self._run = run
        self._expiries: dict[bytes, int] = {}

    def _has_room_for(self, listing: Listing) -> bool:
        if len(self._expiries) >= MAX_CONTACTS:
            self._expiries = {key: at for key, at in self._expiries.items() if at > time.time()}
        if has_room := listing.author in self._expiries or len(self._expiries) < MAX_CONTACTS:
            self._expiries[listing.author] = max(listing.expires, self._expiries.get(listing.author, 0))
        return has_room

    def validate(self, record: Any) -> bool:
        if len(record.value) > MAX_HELLO_BYTES:
            return False
        try:
            listing = Listing.decode(MSGPackSerializer.loads(record.value))
        except (TypeError, ValueError):
            return False
        contact = listing.contact
        return bool(
            contact.run == self._run
            and contact.author == listing.author
            and record.subkey == MSGPackSerializer.dumps(listing.author)
            and record.key == DHTID.generate(source=_key(self._run, listing.author[0])).to_bytes()
            and record.expiration_time == listing.expires < time.time() + 4 * LIFETIME_SECONDS
            and listing.is_authentic
            and contact.is_authentic
            and self._has_room_for(listing)
        )


class Directory:
    def __init__(self, node: Any, identity: Identity, run: bytes) -> None:
        self._node, self._identity, self._run = node, identity, run

    @classmethod
    async def open(cls, p2p: Any, identity: Identity, run: bytes, is_client: bool) -> Self:
        node = await DHTNode.create(
            p2p=p2p,
            node_id=DHTID.generate(source=identity.key),
            client_mode=is_client,
            record_validator=ListingValidator(run),
            cache_size=KEYS,
            cache_refresh_before_expiry=0,
        )
        return cls(node, identity, run)

    async def meet(self, peers: Sequence[Any]) -> None:
        """Unvalidated pings, since hivemind's validation refuses a clock that is three seconds off."""
        await asyncio.gather(*(self._node.protocol.call_ping(peer) for peer in peers[:PINGED]))

    async def publish(self, contact: Contact) -> None:
        listing = self._identity.sign(Listing(contact, int(time.time()) + LIFETIME_SECONDS))
        key = _key(self._run, contact.author[0])
        await self._node.store(key, listing.encode(), float(listing.expires), subkey=contact.author)

    async def search(self) -> list[Contact]:
        keys = [_key(self._run, number) for number in range(KEYS)]
        found = await self._node.get_many(keys, sufficient_expiration_time=float("inf"))
        contacts = []
        for stored in found.values():
            for entry in stored.value.values() if stored and isinstance(stored.value, dict) else ():
                with suppress(FormatError):
                    contacts.append(Listing.decode(entry.value).contact)
        return contacts
