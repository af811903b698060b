"""What a node's dashboard knows. As JSON these records are a public interface: docs/dashboard.md.

Within a version, fields and the values of a `Literal` may be added, and nothing else may change.
Times are Unix seconds on the serving node's clock. No record holds a trainer's network address.
"""

from typing import Literal

from msgspec import Struct

from ..protocol.standing import OrderKind
from ..protocol.status import Activity

STATS_VERSION = 1

Role = Literal["trainer", "bootstrap"]
Phase = Literal["waiting", "syncing", "training", "paused", "stalled", "finished"]
PeerState = Activity | Literal["connected", "gone", "unknown", "revoked", "excluded"]
Verdict = Literal["agrees", "differs"]
EventKind = Literal[
    "joined", "returned", "paused", "left", "done", "gone", "excluded",  # of a peer
    "started", "reorg", "jump",  # of this node
    "run_paused", "run_resumed", "run_extended", "run_ended", "finished",
    "run_changed", "run_rolled_back", "data_added",
]  # fmt: skip


class NodeInfo(Struct, frozen=True):
    id: str
    name: str
    role: Role
    sent: int  # bytes since it started
    received: int


class RunInfo(Struct, frozen=True):
    id: str
    name: str
    rounds: int
    parameters: int
    min_peers: int
    join: str | None  # the command, through a bootstrap
    install: dict[str, str] = {}  # the command, for each kind of machine; empty if the node knows no source
    round_needs: int = 1  # trainers; with fewer, a round closes only when the patience runs out
    ended: bool = False  # by the host, short of the plan
    planned: int | None = None  # the same as `rounds`, unless it was ended
    pending: list[OrderKind] = []  # the host's orders that no update has carried yet


class Progress(Struct, frozen=True):
    phase: Phase
    round: int
    seal: str
    credit_round: int  # how far credit is added up; behind `round` only while the node catches up
    updates: int
    tokens: int
    loss: float | None
    last_round_at: float | None
    round_seconds: float | None  # this and the next two: over the latest rounds that the node saw live
    tokens_per_second: float | None
    seconds_left: float | None
    reorgs: int
    rate: float | None = None  # the newest round's step size
    epochs: float | None = None  # of the swarm's data, where its size is known


class AllIn(Struct, frozen=True):
    """Every byte that trainers reported, summed over all the time that this node has watched the run."""

    since: float
    trainer_rounds: int  # one for each trainer in each round
    sent: int
    received: int
    dense: int  # sent plus received, at one bf16 gradient each way in each trainer-round
    ratio: float | None  # dense / (sent + received)


class Traffic(Struct, frozen=True):
    """Bytes for one trainer in one round."""

    update: int  # at most
    gradient: int  # in bf16
    all_reduce: int | None  # sent in a ring of as many trainers as there are now; None for fewer than two
    sent: float | None  # by the median trainer, with what it passes on for others
    received: float | None
    network_wait: float | None = None  # the median trainer's share of time idle while updates travel
    limited_by: Literal["network", "compute"] | None = None
    update_ratio: float | None = None  # gradient / update
    all_in: AllIn | None = None


class Swarm(Struct, frozen=True):
    trainers: int  # online
    bootstraps: int
    known: int  # online or not, listed or not
    agreeing: int  # replicas whose latest comparable checksum is the majority's
    differing: int


class Credited(Struct, frozen=True):
    rank: int
    tokens: int
    updates: int
    last_round: int


class Reported(Struct, frozen=True):
    """A peer's own word. The measurements are None until it has spoken to this start of the node."""

    name: str
    device: str
    round: int | None = None
    tokens_per_second: float | None = None
    sent: int | None = None
    received: int | None = None
    joules: float | None = None
    stage: int | None = None  # the only one that it holds


class Exclusion(Struct, frozen=True):
    round: int
    reason: str
    message: str
    forfeited: int  # tokens


class Peer(Struct, frozen=True):
    id: str
    role: Role
    state: PeerState
    online: bool
    first_seen: float | None
    last_seen: float | None
    replica: Verdict | None
    credit: Credited | None
    reported: Reported
    excluded: Exclusion | None = None


class Event(Struct, frozen=True):
    at: float
    kind: EventKind
    round: int  # the head then; for a reorg, the last round that stayed
    peer: str | None = None
    undone: int = 0


class Rounds(Struct, frozen=True):
    """Columns of one length. Each point is the mean of the rounds up to its own, since the point before."""

    round: list[int]
    loss: list[float]
    trainers: list[float]
    round_seconds: list[float | None]
    tokens_per_second: list[float | None]  # over this point and the three before


class Curve(Struct, frozen=True):
    round: list[int]
    value: list[float]


class Alert(Struct, frozen=True):
    kind: Literal["loss_spike", "plateau", "stalled"]
    message: str  # it names the host's commands, between backticks


class DataSource(Struct, frozen=True):
    name: str
    weight: float  # as a share of all the weights
    share: float  # of the samples so far
    tokens: int  # in it, as far as it has been read
    epochs: float | None


class Stage(Struct, frozen=True):
    first_layer: int
    parameters: int
    holders: int  # online, and ready to train
    tokens_per_second: float | None  # that they could pass together, by their own word
    is_bottleneck: bool


class Applicant(Struct, frozen=True):
    id: str
    approval: float  # from 0 to 1, of the members' word that it needs


class Suspect(Struct, frozen=True):
    id: str
    reason: str  # as in an exclusion
    accusers: int
    share: float  # from 0 to 1, of the findings that would exclude it


class Admission(Struct, frozen=True):
    mode: str  # open, work or invite
    members: int | None  # in a run that was founded with admission by work
    applicants: list[Applicant]
    suspects: list[Suspect]
    excluded: int


class Sample(Struct, frozen=True):
    prompt: str
    text: str


class Evaluation(Struct, frozen=True):
    scores: dict[str, Curve]  # by task
    round: int | None  # of the samples
    samples: list[Sample]


class Stats(Struct, frozen=True, kw_only=True):
    version: int = STATS_VERSION
    at: float
    node: NodeInfo
    run: RunInfo
    progress: Progress
    traffic: Traffic
    swarm: Swarm
    peers: list[Peer]  # by credit
    links: list[tuple[int, int]]  # positions in `peers`
    events: list[Event]  # newest first
    history: Rounds  # the whole run
    recent: Rounds  # its latest rounds, one point each
    held_out: Curve
    held_out_by_source: dict[str, Curve] = {}
    data: list[DataSource] = []
    evaluation: Evaluation | None = None  # if the run file has one
    alerts: list[Alert] = []
    admission: Admission | None = None  # if the run has audits
    stages: list[Stage] = []  # the first one first


class PeerDetail(Struct, frozen=True, kw_only=True):
    version: int = STATS_VERSION
    peer: Peer
    credit: Curve  # its credited tokens so far
    recent: Curve  # its tokens in each of the latest rounds; 0 where it had no update
    events: list[Event]
