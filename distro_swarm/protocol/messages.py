"""What neighbours say to each other on a link; docs/protocol.md describes the exchanges."""

from typing import Annotated, Literal, Self, get_args

from msgspec import Meta

from .admission import Pass
from .codec import Count, Hash, Key, Struct, decode_strictly, value_at
from .errors import FormatError, VersionError
from .identity import NOBODY, Signature, Signed
from .limits import (
    CHUNK_BYTES,
    MAX_ADDRESS_CHARS,
    MAX_ADDRESSES,
    MAX_CONTACTS_PER_MESSAGE,
    MAX_IDS_PER_MESSAGE,
    MAX_ORDERS_PER_MESSAGE,
    MAX_PIECES,
    MAX_SEALS_PER_MESSAGE,
    MAX_STATUSES_PER_MESSAGE,
    WIRE_VERSION,
)
from .manifest import Manifest, Name
from .records import Checkpoint, Seal, Update
from .release import FIRST_RELEASE, THIS_RELEASE, Release
from .stages import StageNumber
from .standing import Order, Round
from .status import Status
from .work import Trial

Ids = Annotated[tuple[Hash, ...], Meta(max_length=MAX_IDS_PER_MESSAGE)]


class Contact(Signed, frozen=True, tag="contact/1"):
    """Where a node can be dialled. A higher `sequence` replaces a lower one, so no clock is needed."""

    run: Hash
    sequence: Count
    name: Name
    role: Literal["trainer", "bootstrap"]
    addresses: Annotated[
        tuple[Annotated[str, Meta(max_length=MAX_ADDRESS_CHARS)], ...], Meta(max_length=MAX_ADDRESSES)
    ]
    author: Key = NOBODY
    signature: Signature = b""


class Listing(Signed, frozen=True, tag="listing/1"):
    """A contact in the DHT. The expiry is signed, so that nobody can renew an old one."""

    contact: Contact
    expires: Count  # Unix time
    author: Key = NOBODY
    signature: Signature = b""


class Hello(Struct, frozen=True, tag="hello"):
    """Each side's first message. It can gain no field, since the reader's release is not yet known."""

    version: int | Name  # or the release that the run needs, which even the first release shows its user
    run: Hash | None  # None asks for the manifest, the head and statuses, after which the link closes
    admission: Pass | None = None

    @classmethod
    def of(cls, manifest: Manifest, admission: Pass | None) -> Self:
        version = WIRE_VERSION if manifest.release == FIRST_RELEASE else str(manifest.release)
        return cls(version, manifest.id, admission)


class Features(Struct, frozen=True, tag="features"):
    """The second half of a hello: what the sender understands. It answers `ASK_FEATURES`."""

    release: Release
    kinds: Annotated[tuple[Name, ...], Meta(max_length=256)]  # of message


class Refused(Struct, frozen=True, tag="refused"):
    """Follows a hello that is not welcome. The reason completes "This node …"."""

    reason: Annotated[str, Meta(max_length=200)]


class Orders(Struct, frozen=True, tag="orders"):
    orders: Annotated[tuple[Order, ...], Meta(max_length=MAX_ORDERS_PER_MESSAGE)]


class Head(Struct, frozen=True, tag="head"):
    """The sender's best chain. Sent on every change, and as a heartbeat."""

    tip: Hash
    round: Round
    weight: Count
    updates: Count

    @property
    def rank(self) -> tuple[int, int, bytes]:
        return self.weight, self.updates, self.tip


class Have(Struct, frozen=True, tag="have"):
    """The sender holds these updates and their payloads."""

    ids: Ids


class Hub(Struct, frozen=True, tag="hub"):
    """The sender offers to take uploads and to stream every update on."""


class Fresh(Struct, frozen=True, tag="fresh"):
    """Asks the receiver to fetch this update now, and not to wait for a hub."""

    id: Hash
    pieces: Annotated[int, Meta(ge=0, le=MAX_PIECES)]  # how many the sender holds, from the first on


class Subscribe(Struct, frozen=True, tag="subscribe"):
    """Asks a hub to send each new update unasked, or to stop that."""

    is_on: bool


class Streamed(Struct, frozen=True, tag="streamed"):
    """From a hub to a subscriber: an update's record, and then each of its pieces."""

    update: Hash
    body: bytes
    payload: bytes = b""  # with the record, if it is one piece


class Want(Struct, frozen=True, tag="want"):
    """Asks for things by hash; each gets one `Data` or `Missing`. Parts of a blob yield to all else."""

    ids: Ids
    blob: Hash | None = None


class Data(Struct, frozen=True, tag="data"):
    body: bytes
    payload: bytes = b""  # with an update of one piece, saving a round trip


class Packed(Struct, frozen=True, tag="packed"):
    """In place of `Data` for a blob's chunk, to a neighbour that knows this kind."""

    body: bytes


class Missing(Struct, frozen=True, tag="missing"):
    id: Hash


class GetSeals(Struct, frozen=True, tag="get-seals"):
    """Asks for the seals that follow the first of `known` that is on the receiver's chain."""

    known: Annotated[tuple[Hash, ...], Meta(max_length=64)]


class Seals(Struct, frozen=True, tag="seals"):
    seals: Annotated[tuple[Seal, ...], Meta(max_length=MAX_SEALS_PER_MESSAGE)]


class GetCheckpoint(Struct, frozen=True, tag="get-checkpoint"):
    stage: Annotated[StageNumber, Release(0, 2)] = 0


class Offer(Struct, frozen=True, tag="offer"):
    """A checkpoint on the sender's chain, with updates that name it."""

    checkpoint: Checkpoint
    witnesses: Annotated[tuple[Update, ...], Meta(max_length=256)]


class Contacts(Struct, frozen=True, tag="contacts"):
    contacts: Annotated[tuple[Contact, ...], Meta(max_length=MAX_CONTACTS_PER_MESSAGE)]


class GetStatuses(Struct, frozen=True, tag="get-statuses"):
    pass


class Statuses(Struct, frozen=True, tag="statuses"):
    statuses: Annotated[tuple[Status, ...], Meta(max_length=MAX_STATUSES_PER_MESSAGE)]


PassKind = Literal["forward", "backward", "declined"]


class Activations(Struct, frozen=True, tag="activations"):
    """A part of a micro-batch's activations, or of their gradient, between two stage peers."""

    id: Annotated[bytes, Meta(max_length=16)]
    kind: PassKind
    slot: Round  # that the first stage made it for
    body: Annotated[bytes, Meta(max_length=CHUNK_BYTES)]
    is_last: bool


class Applying(Struct, frozen=True, tag="applying"):
    trial: Trial


class Unknown(Struct, frozen=True):
    """Stands for a message of a later release, which is skipped."""

    size: int


_FirstMessage = (
    GetStatuses
    | Statuses
    | Refused
    | Orders
    | Head
    | Have
    | Hub
    | Fresh
    | Want
    | Data
    | Missing
    | GetSeals
    | Seals
    | GetCheckpoint
    | Offer
    | Contacts
)
_KnownMessage = _FirstMessage | Features | Packed | Subscribe | Streamed | Activations | Applying
Message = _KnownMessage | Unknown

FEATURES = Features(THIS_RELEASE, tuple(kind.__struct_config__.tag for kind in get_args(_KnownMessage)))
# The first release bans the sender of anything new. It never sends this message, and ignores it.
ASK_FEATURES = Orders(())


def fit(message: Message, reader: Release) -> Message | None:
    """What may be sent of a message to a node of that release."""
    if reader == FIRST_RELEASE and not isinstance(message, _FirstMessage | Features):
        return None
    return message.as_of(reader)


def decode_message(data: bytes) -> Message:
    try:
        message: Message = decode_strictly(data, _KnownMessage)
    except FormatError:
        if isinstance(kind := value_at(data, 0), str) and kind not in FEATURES.kinds:
            return Unknown(len(data))
        raise
    return message


def decode_hello(data: bytes) -> Hello:
    if value_at(data, 0) == "hello" and (version := value_at(data, 1)) != WIRE_VERSION:
        if not (needed := Release.parse(str(version))):
            raise VersionError("its protocol", version, WIRE_VERSION)
        needed.require()
    hello: Hello = decode_strictly(data, Hello)
    return hello
