"""What a running node tells its user. `--json` prints each as one object, named by its `event` field."""

import operator
from functools import reduce

import msgspec


class Report(msgspec.Struct, frozen=True, tag_field="event"):
    pass


class Listening(Report, frozen=True, tag="listening"):
    address: str  # the best of `addresses` to give to others
    peer_id: str
    dashboard: str | None
    addresses: list[str]


class Joined(Report, frozen=True, tag="joined"):
    run: str
    name: str
    rounds: int
    parameters: int
    payload_bytes: int
    kernels: str | None = None  # those that step the weights; a bootstrap has none
    stage: int | None = None  # the only one that this peer holds


class Needs(Report, frozen=True, tag="needs"):
    """The least that the run takes of this machine, in bytes."""

    memory: int  # on the training device
    disk: int
    download: int  # before the first round, with the log since a checkpoint
    round_bytes_per_peer: int  # down, and about as much up where there is no hub
    round_seconds: float  # at most


class RoundDone(Report, frozen=True, tag="round"):
    round: int
    seal: str
    state: str | None  # checksum of this node's own weights; a bootstrap has none
    loss: float  # the contributors' self-reported training loss, weighted by tokens
    contributors: list[str]
    tokens: int  # in the whole chain
    updates: int  # likewise
    sent: int = 0  # bytes since the start, on all links
    received: int = 0
    rounds: int = 0  # the run's last, which its host may change
    rate: float | None = None  # the step size
    epochs: float | None = None  # of the swarm's data, where its size is known
    stages: dict[str, str] = {}  # the checksum of each stage that this peer holds, by its number


class Reorg(Report, frozen=True, tag="reorg"):
    """The rounds after `round` are undone, and will be reported again."""

    round: int


class Finished(Report, frozen=True, tag="finished"):
    round: int
    state: str | None


class HeldOut(Report, frozen=True, tag="held_out"):
    round: int
    loss: float
    sources: dict[str, float] = {}  # in a run with several


class Scored(Report, frozen=True, tag="scored"):
    """What this node, as an evaluator, measured at a checkpoint."""

    round: int
    scores: dict[str, float]  # by task: its acc_norm, or its acc, or else its first metric
    samples: list[str]  # one for each of the run's prompts


class OrderApplied(Report, frozen=True, tag="order"):
    round: int
    number: int
    kind: str


class Published(Report, frozen=True, tag="published"):
    update: str
    slot: int
    tokens: int
    bytes: int


class Landed(Report, frozen=True, tag="landed"):
    update: str
    round: int


class Lost(Report, frozen=True, tag="lost"):
    update: str
    reason: str


class Excluded(Report, frozen=True, tag="excluded"):
    peer_id: str
    round: int
    reason: str  # stable, for programs
    message: str


class Probation(Report, frozen=True, tag="probation"):
    """This peer has sent a trial."""

    round: int
    shown: int  # rounds of work
    needed: int
    approval: float  # from 0 to 1, of the members' word that it needs


class Privacy(Report, frozen=True, tag="privacy"):
    """This peer has made a differentially private update."""

    spent: float  # of epsilon
    epsilon: float
    delta: float


class Admitted(Report, frozen=True, tag="admitted"):
    peer_id: str
    round: int


class Linked(Report, frozen=True, tag="neighbours"):
    peers: list[str]


class Progress(Report, frozen=True, tag="progress"):
    label: str
    done: int
    total: int | None


class Energy(Report, frozen=True, tag="energy"):
    joules: float  # used by the whole GPU since this node started


class Notice(Report, frozen=True, tag="notice"):
    kind: str  # stable, for programs
    message: str


_decoder = msgspec.json.Decoder(reduce(operator.or_, Report.__subclasses__()))


def decode_report(line: bytes) -> Report:
    report: Report = _decoder.decode(line)
    return report
