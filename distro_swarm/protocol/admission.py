"""Invitations: certificates from the run's key, which every node checks offline.

An invitation names a fresh key, whose secret half travels in the token. The volunteer uses that to sign
a pass for their own identity, which the host therefore never knows.
"""

import re
from typing import Annotated, Self

import base58
from msgspec import Meta

from .codec import Hash, Key, Record
from .errors import FormatError, UserError, VersionError
from .identity import NOBODY, Identity, Signature, Signed
from .manifest import Manifest, Name

TOKEN_PREFIX = "distro_"
MAX_TOKEN_CHARS = 2_000


class Invitation(Signed, frozen=True, tag="invitation/1"):
    run: Hash
    name: Name
    key: Key
    author: Key = NOBODY
    signature: Signature = b""


class Pass(Signed, frozen=True, tag="pass/1"):
    invitation: Invitation
    holder: Key
    author: Key = NOBODY
    signature: Signature = b""

    def is_for(self, holder: bytes, manifest: Manifest) -> bool:
        invitation = self.invitation
        return (
            (self.holder, self.author) == (holder, invitation.key)
            and (invitation.run, invitation.author) == (manifest.id, manifest.author)
            and invitation.is_authentic
            and self.is_authentic
        )


class Token(Record, frozen=True, tag="token/1"):
    invitation: Invitation
    secret: Annotated[bytes, Meta(min_length=32, max_length=32)]

    @classmethod
    def issue(cls, manifest: Manifest, run_key: Identity, name: str, secret: bytes) -> Self:
        return cls(run_key.sign(Invitation(manifest.id, name, Identity(secret).key)), secret)

    def pass_for(self, holder: bytes) -> Pass:
        return Identity(self.secret).sign(Pass(self.invitation, holder))

    def to_text(self) -> str:
        return TOKEN_PREFIX + base58.b58encode(self.encode()).decode()

    @classmethod
    def from_text(cls, text: str) -> Self:
        """As people paste it: quoted, or wrapped over lines."""
        try:
            if len(text) > MAX_TOKEN_CHARS:
                raise FormatError("too long")
            token = cls.decode(base58.b58decode(re.sub(r"\W", "", text).removeprefix(TOKEN_PREFIX)))
            if token.invitation.is_authentic and Identity(token.secret).key == token.invitation.key:
                return token
        except VersionError as error:
            raise UserError(
                f"The invitation is from another release: {error}.", "Upgrade distro-swarm."
            ) from None
        except ValueError:
            pass
        raise UserError(
            "The invitation is cut short or mistyped.",
            f"Copy the whole token; it starts with {TOKEN_PREFIX}.",
        )
