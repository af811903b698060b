"""Chooses neighbours: a bounded number, drawn at random from the contacts that nodes pass around."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from ..protocol.address import Address, decode_address
from ..protocol.codec import decode_strictly, pack
from ..protocol.errors import FormatError
from ..protocol.limits import MAX_ADDRESSES, MAX_CONTACTS, MAX_CONTACTS_PER_MESSAGE
from ..protocol.messages import Contact, Contacts
from .context import Context, is_known
from .neighbours import Dial

DEGREE = 8  # links that a node opens itself
MAX_LINKS = {"trainer": 32, "bootstrap": 256}
STRANGERS = {"trainer": 8, "bootstrap": 128}  # of those links, in a run that admits by work
STRANGERS_DIALLED = 2
SOUGHT_BOOTSTRAPS = 3  # for their upload, among the links that a node opens
MAX_DIALS = 8
EXCHANGE_SECONDS = 15.0
PROBE_SECONDS = 30.0  # two halves of a healed network, each with links enough, meet through probes
RETRY_SECONDS = 8.0
RARE_RETRY_SECONDS = 300.0  # for a node that has been away longer than RECENT_SECONDS
RECENT_SECONDS = 600.0
BAN_SECONDS = 60.0
REMEMBERED = 64


@dataclass
class _Known:
    seen_at: float
    contact: Contact | None = None
    given: tuple[Address, ...] = ()  # by the user
    dial_at: float = 0.0
    failures: int = 0
    banned_until: float = -float("inf")

    def addresses(self) -> tuple[Address, ...]:
        found = list(self.given)
        for text in self.contact.addresses if self.contact else ():
            with suppress(FormatError):  # a later release may know more kinds
                address = decode_address(text)
                if self.contact and address.key == self.contact.author:
                    found.append(address)
        return tuple(dict.fromkeys(found))


class Overlay:
    def __init__(
        self, context: Context, name: str, seeds: Sequence[Address], now: float, *, trains: bool
    ) -> None:
        self._manifest, self._identity, self._log = context.manifest, context.identity, context.log
        self._neighbours, self._random = context.neighbours, context.random
        self._name, self._ledger = name, context.ledger
        self._role: Literal["trainer", "bootstrap"] = "trainer" if trains else "bootstrap"
        self._known: dict[bytes, _Known] = {}
        self._unreferred: set[bytes] = set()
        self._dialling: set[bytes] = set()
        self._exchange_at, self._probe_at = now + EXCHANGE_SECONDS, now + PROBE_SECONDS
        self._is_saved = True
        self.wanted: frozenset[bytes] = frozenset()  # links that it opens whatever their number
        self.contact = self._sign(())
        for seed in seeds:
            if seed.key != self._identity.key:
                self._known.setdefault(seed.key, _Known(now, dial_at=now)).given += (seed,)
        with suppress(FormatError):  # they are only hints
            self.learn(decode_strictly(self._log.fact("contacts") or b"", list[Contact]), now)

    def contact_of(self, peer: bytes) -> Contact | None:
        return self._known[peer].contact if peer in self._known else None

    def _sign(self, addresses: Sequence[Address]) -> Contact:
        sequence = int.from_bytes(self._log.fact("sequence") or b"") + 1
        self._log.set_fact("sequence", sequence.to_bytes(8))
        texts = tuple(map(str, addresses[:MAX_ADDRESSES]))
        return self._identity.sign(Contact(self._manifest.id, sequence, self._name, self._role, texts))

    def set_addresses(self, addresses: Sequence[Address]) -> None:
        if tuple(map(str, addresses[:MAX_ADDRESSES])) != self.contact.addresses:
            self.contact = self._sign(addresses)
            self._neighbours.broadcast(Contacts((self.contact,)))

    def admits(self, peer: bytes, now: float) -> bool:
        known = self._known.get(peer)
        links = self._neighbours.by_key
        return not (known and known.banned_until > now) and (
            peer in links or len(links) < MAX_LINKS[self._role]
        )

    def is_stranger(self, peer: bytes) -> bool:
        is_given = peer in self._known and bool(self._known[peer].given)
        return not (is_given or is_known(self._ledger, self._neighbours, peer))

    def surplus_strangers(self) -> int:
        """How many more of them have linked to this node than it has places for."""
        links = self._neighbours.by_key.items()
        return sum(not link.outbound and self.is_stranger(key) for key, link in links) - STRANGERS[self._role]

    def referrals(self) -> Contacts:
        """Only nodes that are linked right now, so that the dead are not passed on."""
        contacts = list(filter(None, map(self.contact_of, self._neighbours.by_key)))
        count = min(len(contacts), MAX_CONTACTS_PER_MESSAGE - 1)
        return Contacts((self.contact, *self._random.sample(contacts, count)))

    def learn(self, contacts: Iterable[Contact], now: float, sender: bytes | None = None) -> None:
        for contact in contacts:
            known = self._known.get(contact.author)
            held = known.contact if known else None
            # A node that lost its log counts from one again, so its own word beats any sequence.
            is_newer = (
                not held or held.sequence < contact.sequence or (contact.author == sender and held != contact)
            )
            if contact.author == self._identity.key or not is_newer:
                continue
            if contact.run != self._manifest.id or not contact.is_authentic:
                raise FormatError("it sent a contact that is forged, or from another run")
            self._manifest.check_release(contact)
            known = known or self._remember(contact.author, now)
            known.contact, known.seen_at, known.failures = contact, now, 0
            known.dial_at = max(now, known.banned_until)
            self._is_saved = False

    def _remember(self, peer: bytes, now: float) -> _Known:
        if len(self._known) >= MAX_CONTACTS:
            spare = (
                key
                for key, known in self._known.items()
                if not (
                    known.given
                    or key in self._neighbours.by_key
                    or key in self._ledger.head.standing.worker_by_key
                )
            )
            del self._known[max(spare, key=lambda key: (self._known[key].failures, self._known[key].seen_at))]
        return self._known.setdefault(peer, _Known(now, dial_at=now))

    def link_up(self, peer: bytes, now: float) -> None:
        self._dialling.discard(peer)
        if peer not in self._known:
            self._remember(peer, now)
        self._unreferred.add(peer)
        self._neighbours.send(peer, Contacts((self.contact,)))

    def on_contacts(self, peer: bytes, contacts: Iterable[Contact], now: float) -> None:
        """Referrals wait for a newcomer's contact, so that two who come at once still meet."""
        self.learn(contacts, now, peer)
        self._neighbours.by_key[peer].serves |= self._is_bootstrap(peer)
        if peer in self._unreferred:
            self._unreferred.remove(peer)
            self._neighbours.send(peer, self.referrals())
        self.dial(now)

    def link_down(self, peer: bytes, lasted: float, now: float, *, ban: bool = False) -> None:
        self._unreferred.discard(peer)
        known = self._known[peer]
        known.seen_at = now
        if lasted > RETRY_SECONDS:
            known.failures = 0
        if ban:
            known.banned_until = now + BAN_SECONDS
        self._back_off(known, now)

    def dial_ended(self, peer: bytes, now: float) -> None:
        self._dialling.discard(peer)
        if peer in self._known and peer not in self._neighbours.by_key:
            self._back_off(self._known[peer], now)

    def _back_off(self, known: _Known, now: float) -> None:
        is_recent = known.given or now - known.seen_at < RECENT_SECONDS or not self._neighbours.by_key
        wait = min(2 ** min(known.failures, 10) / 2, RETRY_SECONDS if is_recent else RARE_RETRY_SECONDS)
        known.failures += 1
        known.dial_at = max(now + wait * self._random.uniform(0.7, 1.3), known.banned_until)

    def dial(self, now: float) -> None:
        links = self._neighbours.by_key
        due = [
            key
            for key, known in self._known.items()
            if known.dial_at <= now
            and key not in links
            and key not in self._dialling
            and (known.given or (known.contact and known.contact.addresses))
        ]
        if not due:
            return
        room = DEGREE - sum(link.outbound for link in links.values()) - len(self._dialling)
        self._random.shuffle(due)
        if room <= 0 and now >= self._probe_at:
            room, self._probe_at = 1, now + PROBE_SECONDS
        else:
            due.sort(key=lambda key: min(self._known[key].failures, 2))
        if self._manifest.rules.by_work:
            dialled = (*self._dialling, *(key for key, link in links.items() if link.outbound))
            strangers = sorted(filter(self.is_stranger, due), key=lambda key: not self._is_bootstrap(key))
            unwanted = set(strangers[max(0, STRANGERS_DIALLED - sum(map(self.is_stranger, dialled))) :])
            due = sorted((key for key in due if key not in unwanted), key=self.is_stranger)
        given = [key for key in due if self._known[key].given or key in self.wanted]
        lacking = SOUGHT_BOOTSTRAPS - sum(map(self._is_bootstrap, (*links, *self._dialling)))
        given += [key for key in due if key not in given and self._is_bootstrap(key)][: max(0, lacking)]
        others = [key for key in due if key not in given][: max(0, room - len(given))]
        for key in (*given, *others[: max(0, MAX_DIALS - len(self._dialling))]):
            self._dialling.add(key)
            self._neighbours.act(Dial(key, self._known[key].addresses()))

    @property
    def awaits_bootstrap(self) -> bool:
        """Whether it is dialling one for the first time."""
        return any(self._is_bootstrap(key) and not self._known[key].failures for key in self._dialling)

    def _is_bootstrap(self, peer: bytes) -> bool:
        contact = self.contact_of(peer)
        return contact is not None and contact.role == "bootstrap"

    def surplus(self) -> bytes | None:
        """The oldest link that this node opened, once a probe has made one too many."""
        opened = [
            key for key, link in self._neighbours.by_key.items() if link.outbound and key not in self.wanted
        ]
        spare = [key for key in opened if not self._known[key].given]
        spare.sort(key=self._is_bootstrap)
        return spare[0] if len(opened) > DEGREE + 1 and spare else None

    def tick(self, now: float) -> None:
        if now >= self._exchange_at:
            self._exchange_at = now + EXCHANGE_SECONDS
            links = list(self._neighbours.by_key)
            for peer in self._random.sample(links, 1) if len(links) >= DEGREE else links:
                self._neighbours.send(peer, self.referrals())
        if not self._is_saved:
            self._is_saved = True
            best = sorted(
                self._known.items(),
                key=lambda item: (item[0] not in self._neighbours.by_key, -item[1].seen_at),
            )
            contacts = [known.contact for _, known in best[:REMEMBERED] if known.contact]
            self._log.set_fact("contacts", pack(contacts))
        self.dial(now)
