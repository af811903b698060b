"""First contact with a run, to join it or to ask how it is going: from an address to the manifest."""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..net.link_scheduler import LinkScheduler
from ..protocol.address import Address, Endpoint
from ..protocol.admission import Pass, Token
from ..protocol.errors import FormatError, UserError, VersionError
from ..protocol.identity import Identity
from ..protocol.limits import WIRE_VERSION
from ..protocol.manifest import Manifest
from ..protocol.messages import Data, Head, Hello, Refused, Statuses
from ..protocol.reports import Notice, Report
from ..protocol.status import Status
from ..store.files import write_atomically
from .choice import open_transport
from .dialling import answering, dial
from .interface import Transport, Unreachable
from .link import CLOSED, Link
from .listen import Placement, claim_port

MANIFEST_SECONDS = 60.0
_REMEDY = "Check that the host is running and that its port is open, or ask for a current address."

T = TypeVar("T")


class About(NamedTuple):
    manifest: Manifest
    head: Head
    statuses: list[Status]  # the node's own first


class TurnedAway(UserError):
    pass


def turned_away(reason: str) -> UserError:
    return TurnedAway(
        f"This node {reason}.",
        "Ask the run's host. Pass a new invitation with --invite; after an exclusion, use a new --home too.",
    )


async def _first(seeds: Sequence[Address], attempt: Callable[[Address], Awaitable[T]]) -> T:
    tasks = [asyncio.ensure_future(attempt(seed)) for seed in seeds]
    problems: list[Exception] = []
    try:
        for task in asyncio.as_completed(tasks):
            try:
                return await task
            except (Unreachable, UserError) as error:
                problems.append(error)
    finally:
        for one in tasks:
            one.cancel()
    refusal = next((problem for problem in problems if isinstance(problem, UserError)), None)
    raise refusal or Unreachable("; ".join(dict.fromkeys(map(str, problems[:3]))))


class FirstContact:
    """Keeps trying for `wait_seconds` in all, since a peer is often started before its host."""

    def __init__(
        self,
        seeds: Sequence[Address],
        wait_seconds: float,
        report: Callable[[Report], None],
        admission: Pass | None = None,
    ) -> None:
        self._admission = admission
        self._seeds, self._report = seeds, report
        self._deadline = time.monotonic() + wait_seconds
        self._said = ""

    async def wait_for_a_listener(self) -> None:
        await self._persist(lambda seed: answering([seed], lambda *_: True))

    async def about(self, transport: Transport, scheduler: LinkScheduler) -> About:
        return await self._persist(lambda seed: _ask(transport, seed, scheduler, self._admission))

    async def about_if_reachable(self, transport: Transport, scheduler: LinkScheduler) -> About | None:
        try:
            return await _first(self._seeds, lambda seed: _ask(transport, seed, scheduler, self._admission))
        except Unreachable as problem:
            message = f"Cannot reach the address given: {problem}. Trying the peers that this node remembers."
            self._report(Notice("unreachable", message))
            return None

    async def _persist(self, attempt: Callable[[Address], Awaitable[T]]) -> T:
        while True:
            try:
                return await _first(self._seeds, attempt)
            except Unreachable as problem:
                cause, left = f"Cannot reach the swarm: {problem}.", self._deadline - time.monotonic()
            if left <= 0:
                raise UserError(cause, _REMEDY)
            if cause != self._said:
                self._said = cause
                self._report(Notice("unreachable", f"{cause} {_REMEDY} Trying for {left:.0f} s more."))
            await asyncio.sleep(min(1.0, left))


async def _ask(
    transport: Transport, seed: Address, scheduler: LinkScheduler, admission: Pass | None
) -> About:
    link = Link(await dial(transport, seed.key, [seed], lambda *_: True), scheduler)
    try:
        hello = await link.greet(Hello(WIRE_VERSION, None, admission))
        async with asyncio.timeout(MANIFEST_SECONDS):
            if isinstance(data := await link.receive(), Refused):
                raise turned_away(data.reason)
            head, nearby = await link.receive(), await link.receive()
        if not (isinstance(data, Data) and isinstance(head, Head) and isinstance(nearby, Statuses)):
            raise FormatError("it did not introduce its run")
        manifest = Manifest.decode(data.body)
        if manifest.id != hello.run or not manifest.is_authentic:
            raise FormatError("its manifest is not signed, or not its own")
    except VersionError as error:
        raise UserError(
            f"The node at {seed.endpoint} runs an incompatible release: {error}.",
            "Install the same release of distro-swarm as the host.",
        ) from None
    except FormatError as error:
        raise UserError(
            f"The node at {seed.endpoint} answered wrongly: {error}.", "Join through another node's address."
        ) from None
    except CLOSED:
        raise Unreachable(f"the node at {seed.endpoint} is not ready") from None
    finally:
        link.close()
    return About(manifest, head, [status for status in nearby.statuses if status.is_authentic])


@asynccontextmanager
async def temporary_transport(identity: Identity, name: str | None = None) -> AsyncIterator[Transport]:
    """For a command with no home. It listens on loopback and answers nobody."""
    placement = Placement(claim_port(Endpoint("127.0.0.1", 0), "--listen"))
    with tempfile.TemporaryDirectory() as folder:
        write_atomically(path := Path(folder) / "identity.key", identity.encode(), mode=0o600)
        transport = open_transport(name, identity, path, placement)
        try:
            await transport.start(lambda _: asyncio.sleep(0))
            yield transport
        finally:
            await transport.close()


async def enquire(seeds: Sequence[Address], token: Token | None, transport_name: str | None = None) -> About:
    """Asks under a throwaway identity, and without joining."""
    identity = Identity()
    contact = FirstContact(seeds, 0, lambda _: None, token.pass_for(identity.key) if token else None)
    await contact.wait_for_a_listener()
    async with temporary_transport(identity, transport_name) as transport:
        return await contact.about(transport, LinkScheduler())
