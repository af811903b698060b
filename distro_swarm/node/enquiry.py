"""Asks a node how its run is going, under a throwaway identity and without joining."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..protocol.address import Address, Endpoint
from ..protocol.admission import Token
from ..protocol.identity import Identity
from ..store.files import write_atomically
from ..transport.bandwidth import Meter
from ..transport.choice import open_transport
from ..transport.first_contact import About, FirstContact
from ..transport.interface import Stream
from ..transport.listen import Placement, claim_port


async def ignore_stream(_: Stream) -> None:
    pass


async def enquire(seeds: Sequence[Address], token: Token | None, transport_name: str | None = None) -> About:
    identity = Identity()
    introduction = FirstContact(seeds, 0, lambda _: None, token.pass_for(identity.key) if token else None)
    await introduction.wait_for_a_listener()
    placement = Placement(claim_port(Endpoint("127.0.0.1", 0), "--listen"))
    with tempfile.TemporaryDirectory() as folder:
        write_atomically(path := Path(folder) / "identity.key", identity.encode(), mode=0o600)
        transport = open_transport(transport_name, identity, path, placement)
        try:
            await transport.start(ignore_stream)
            return await introduction.about(transport, Meter())
        finally:
            await transport.close()
