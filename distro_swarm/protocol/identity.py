"""Ed25519 identities. One key signs a node's records and secures its libp2p connections."""

from functools import lru_cache
from typing import Annotated, Self, TypeVar

import base58
import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from .codec import Record, pack
from .errors import FormatError

Signature = Annotated[bytes, msgspec.Meta(max_length=64)]
NOBODY = bytes(32)  # the author of a record until it is signed

# libp2p's protobuf framing of Ed25519 keys; a peer id is the public one inside an identity multihash.
_PRIVATE_PREFIX = bytes.fromhex("08011240")
_PEER_ID_PREFIX = bytes.fromhex("002408011220")


@lru_cache(maxsize=4096)
def peer_id(key: bytes) -> str:
    return base58.b58encode(_PEER_ID_PREFIX + key).decode()


def key_of(peer: str) -> bytes:
    try:
        raw = base58.b58decode(peer) if len(peer) <= 64 else b""
    except ValueError:
        raw = b""
    if len(raw) != len(_PEER_ID_PREFIX) + 32 or not raw.startswith(_PEER_ID_PREFIX):
        raise FormatError("not an Ed25519 peer id")
    return raw[-32:]


class _SignatureFields:
    author: bytes
    signature: bytes


class Signed(Record, _SignatureFields, frozen=True):
    """A subclass declares `author` and `signature` itself, so that added fields can follow them."""

    def signed_bytes(self) -> bytes:
        return pack(msgspec.structs.replace(self, signature=b""))

    @property
    def is_authentic(self) -> bool:
        return _verify(self.author, self.signature, self.signed_bytes())


S = TypeVar("S", bound=Signed)


@lru_cache(maxsize=256)  # several neighbours often send the same record
def _verify(key: bytes, signature: bytes, message: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(key).verify(signature, message)
    except InvalidSignature:
        return False
    return True


class Identity:
    def __init__(self, seed: bytes | None = None) -> None:
        self._private = Ed25519PrivateKey.from_private_bytes(seed) if seed else Ed25519PrivateKey.generate()
        self.key = self._private.public_key().public_bytes_raw()
        self.peer_id = peer_id(self.key)

    def sign(self, record: S) -> S:
        authored = msgspec.structs.replace(record, author=self.key)
        return msgspec.structs.replace(authored, signature=self._private.sign(authored.signed_bytes()))

    @property
    def seed(self) -> bytes:
        return self._private.private_bytes_raw()

    def encode(self) -> bytes:
        """libp2p's private key file."""
        return _PRIVATE_PREFIX + self.seed + self.key

    @classmethod
    def decode(cls, data: bytes) -> Self:
        if len(data) == len(_PRIVATE_PREFIX) + 64:
            identity = cls(data[4:36])
            if identity.encode() == data:
                return identity
        raise FormatError("not a libp2p Ed25519 private key")
