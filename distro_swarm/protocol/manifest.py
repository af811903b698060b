"""A run's manifest: everything that all its nodes must agree on. Its hash is the run id."""

from typing import Annotated, Any, Self

from msgspec import Meta
from msgspec.structs import force_setattr

from .changes import Seconds
from .codec import Count, Hash, Key, Struct, release_of, value_at
from .data import Sources
from .errors import FormatError
from .identity import NOBODY, Signature, Signed
from .limits import (
    MAX_ASSETS,
    MAX_LIST_LENGTH,
    MAX_NAME_CHARS,
    MAX_PASS_BYTES,
    MAX_PAYLOAD_BYTES,
    MAX_ROUNDS,
    MAX_STAGES,
    MAX_STALENESS,
    MAX_UPDATES_PER_SEAL,
)
from .origin import Origin
from .release import FIRST_RELEASE, Release
from .stages import Stage, StageNumber

_RELEASE_INDEX = 15  # in every manifest that has one, so that an older release can find it

Name = Annotated[str, Meta(max_length=MAX_NAME_CHARS)]


class Rules(Struct, frozen=True):
    """The ledger's parameters; docs/protocol.md explains each."""

    rounds: Annotated[int, Meta(ge=1, le=MAX_ROUNDS)]
    round_seconds: Seconds  # the longest a peer trains for one update
    token_cap: Annotated[int, Meta(ge=1, le=2**40)]  # a peer stops early here; no update weighs more
    grace_seconds: Seconds  # G: how long a round waits for stragglers
    patience_seconds: Seconds  # T: how long without progress before a node is stranded, or finished
    staleness: Annotated[int, Meta(ge=2, le=MAX_STALENESS)] = 16  # S, in rounds
    checkpoint_every: Annotated[int, Meta(ge=1, le=10_000)] = 100  # C, in rounds
    faults: Annotated[int, Meta(ge=0, le=255)] = 0  # f
    min_peers: Annotated[int, Meta(ge=1, le=MAX_UPDATES_PER_SEAL)] = 1  # round 1 waits for this many
    overlap: bool = True  # compute the next update while this one travels
    invite_only: bool = False
    audits: bool = False  # peers check each other's updates, and exclude who fails
    # K: a round is also checkpointed if it takes the chain's updates past a multiple of this.
    checkpoint_updates: Annotated[int, Meta(ge=0, le=2**40), Release(0, 2)] = 0
    batch_tokens: Annotated[int, Meta(ge=0, le=2**48), Release(0, 2)] = 0  # the size of a step; 0 is any
    # In a larger swarm, payloads shrink until a round's take as much as this many whole ones; 0 is never.
    round_payloads: Annotated[int, Meta(ge=0, le=MAX_UPDATES_PER_SEAL), Release(0, 2)] = 0
    stages: Annotated[StageNumber, Release(0, 2)] = 0  # that the model is cut into, if it is
    by_work: Annotated[bool, Release(0, 2)] = False  # anyone may join once members have checked its work
    # If updates carry receipts: the most tokens that one sample in them counts for.
    receipt_tokens: Annotated[int, Meta(ge=0, le=2**24), Release(0, 2)] = 0

    def __post_init__(self) -> None:
        if self.patience_seconds < self.round_seconds + 2 * self.grace_seconds:
            raise ValueError("patience_seconds must be at least round_seconds + 2 * grace_seconds")

    @property
    def has_invitations(self) -> bool:
        return self.invite_only or self.by_work

    def whole_payloads(self, rounds: int, updates: int) -> int:
        """How many take as many bytes as these rounds' honest updates."""
        return min(updates, rounds * self.round_payloads) if self.round_payloads else updates


class Manifest(Signed, frozen=True, tag="manifest/1"):
    """Signed by the run's key. The `task` and `optimizer` maps are checked by the layers that read them."""

    name: Name
    nonce: Hash  # two runs of one run file are different runs
    rules: Rules
    task: dict[str, Any]
    optimizer: dict[str, Any]
    parameters: Annotated[int, Meta(ge=1, le=2**40)]  # how many are trained
    payload_bytes: Annotated[int, Meta(ge=1, le=MAX_PAYLOAD_BYTES)]  # the most an update may carry
    weights: Hash  # blob: the trained parameters at round 0, as safetensors
    assets: Annotated[tuple[Hash, ...], Meta(max_length=MAX_ASSETS)]  # blobs that every node holds
    shards: Annotated[
        tuple[Hash, ...], Meta(max_length=MAX_LIST_LENGTH)
    ]  # of training data, in a run of release 0.1
    asset_bytes: Count = 0  # in all, so that a joiner knows what it takes on
    shard_bytes: Count = 0
    author: Key = NOBODY
    signature: Signature = b""
    release: Annotated[Release, Release(0, 2)] = FIRST_RELEASE  # whose rules and records the run keeps
    origins: Annotated[tuple[Origin, ...], Meta(max_length=MAX_STAGES), Release(0, 2)] = ()  # of weights
    sources: Annotated[Sources, Release(0, 2)] = ()  # of training data
    stages: Annotated[tuple[Stage, ...], Meta(max_length=MAX_STAGES), Release(0, 2)] = ()
    pass_bytes: Annotated[int, Meta(ge=0, le=MAX_PASS_BYTES), Release(0, 2)] = (
        0  # between two stages, at most
    )

    def __post_init__(self) -> None:
        force_setattr(self, "release", max(self.release, release_of(self)))

    @classmethod
    def decode(cls, data: bytes) -> Self:
        match value_at(data, _RELEASE_INDEX):
            case [int(major), int(minor)]:
                Release(major, minor).require()
        return super().decode(data)

    def first_weights(self, stage: int) -> bytes:
        return self.stages[stage - 1].weights if stage else self.weights

    def parameters_in(self, stage: int) -> int:
        return self.stages[stage - 1].parameters if stage else self.parameters

    def origins_of(self, blob: bytes) -> list[Origin]:
        """What that blob can be made from."""
        parts = {stage.weights for stage in self.stages} if blob == self.weights else set()
        return [origin for origin in self.origins if origin.blob == blob or origin.blob in parts]

    @property
    def can_change(self) -> bool:
        """Whether its host can change its settings and its data, and roll it back."""
        return self.release > FIRST_RELEASE

    def check_release(self, record: Struct) -> None:
        """Every node of a run must be able to read all its records, whoever passes them on."""
        if release_of(record) > self.release:
            raise FormatError(f"a record has fields that a run of {self.release} does not allow")
