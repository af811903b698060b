"""What a run would take of its peers, worked out before it exists. docs/home-hardware.md has the method."""

import math

import msgspec
from msgspec.structs import replace

from ...net.gossip.gossip import most_pending
from ...net.gossip.routing import BACKUP_SHARE, LEAST_HUB_BYTES
from ...net.overlay import DEGREE, MAX_LINKS, SOUGHT_BOOTSTRAPS
from ...net.statuses import heartbeat_seconds, status_seconds
from ...protocol.limits import MAX_UPDATES_PER_SEAL, PIECE_BYTES
from ...protocol.manifest import Manifest, Rules
from ...protocol.payload_sizes import fitting_size
from ...train.compute.memory_modes import MEMORY_MODES
from ...train.runfile.rules import with_checkpoints
from .budget import PROCESS_BYTES, log_to_join, needs_of, record_bytes, usual_disk
from .ways_to_train import WayToTrain

WIRE_SHARE = 1.06  # TCP, encryption and framing
ACKNOWLEDGED_SHARE = 66 / (2 * 1_514)  # of a download, that goes back up: a header for every second packet
SMALL_MESSAGE_BYTES = 220  # in a packet of its own, with its acknowledgement
ID_BYTES, STATUS_BYTES = 34, 400
HUB_SLACK = 1.1  # an exchange against its slowest link's time
GOSSIP_SLACK = 1.3
GRACE_EXCHANGES = 1.5
LENGTHENING = 1.002
PACKED_SHARE = 0.84  # of fp32 weights, on the wire
BUSIEST_LINK = 0.8  # the share of a round that its exchange may take, so that a joiner can catch up
LONGEST_ROUND_SECONDS = 20_000
MOST_COMPRESSION = 10**6
MOST_GROWTH = 4
CARD_SPEED = 8_000 * 1.2e9  # tokens a second × parameters, of a 24 GB card
FASTEST_TOKENS_PER_SECOND = 200_000  # a small model cannot keep a card busy
MONTH_SECONDS = 30 * 86_400


class Links(msgspec.Struct, frozen=True):
    """In bytes a second."""

    upload: float
    download: float
    hub_upload: float | None
    monthly: float = math.inf  # the bytes that a volunteer may send and receive


class Workload(msgspec.Struct, frozen=True):
    parameters: int  # that are trained
    compression: float
    payload_bytes: int
    rules: Rules
    tokens_per_second: float  # of one peer
    frozen: int = 0  # parameters

    def payload_at(self, peers: int) -> int:
        return fitting_size(self.payload_bytes, self.rules.round_payloads, peers)

    def update_at(self, peers: int) -> float:
        """On the wire."""
        tokens = self.compute_seconds(peers) * self.tokens_per_second
        return WIRE_SHARE * (self.payload_at(peers) + record_bytes(self.rules, tokens))

    def compute_seconds(self, peers: int) -> float:
        rules = self.rules
        tokens = min(rules.token_cap, rules.batch_tokens / peers or math.inf)
        return min(rules.round_seconds, tokens / self.tokens_per_second)


def usual_speed(parameters: int) -> float:
    return min(round(CARD_SPEED / parameters), FASTEST_TOKENS_PER_SECOND)


class Way(msgspec.Struct, frozen=True):
    """One way to exchange a round. Traffic is one peer's, in bytes."""

    sent: int
    received: int
    exchange_seconds: float
    round_seconds: float
    monthly_sent: int
    monthly_received: int
    most_peers: int  # before the network, and not compute, sets the pace
    step_tokens: int
    tokens_per_second: float  # of the whole swarm
    seconds_to_finish: float


class Plan(msgspec.Struct, frozen=True, tag="plan", tag_field="event"):
    parameters: int
    peers: int
    update_bytes: int
    checkpoint_bytes: int
    first_download_seconds: float
    memory: dict[str, dict[str, int]]  # by mode: on the GPU, beside it, and on a CPU alone
    gossip: Way
    hub: Way | None  # None where updates are too small to go through one
    hub_upload_needed: float  # for a hub not to be the slowest link
    hub_monthly_sent: int
    hubs_needed: int
    settings: dict[str, float]  # for the run file's [swarm]; none if nothing would work
    compression: float
    compute_seconds: float
    rounds: int
    peer_tokens_per_second: float
    joiner_log_bytes: int  # at most, on top of the checkpoint
    disk: dict[str, int]  # without the data
    recommended: Way | None  # what the settings give
    recommended_compression: float | None
    needs_hub: bool
    ways_to_train: list[WayToTrain] = []  # on the card that was asked about, the fastest first


def _exchange(update: float, peers: int, links: Links, *, through_hub: bool) -> tuple[float, float, float]:
    received = (peers - 1) * update
    if not through_hub:
        return received, received, GOSSIP_SLACK * received / min(links.upload, links.download)
    fan_out = peers * received / links.hub_upload if links.hub_upload else 0
    up, down = (update + ACKNOWLEDGED_SHARE * received) / links.upload, received / links.download
    # No download starts before the first piece is up, and the last pieces come down after every upload.
    piece = min(1, PIECE_BYTES / update)
    return (
        update,
        received,
        HUB_SLACK * max(up + piece * down, piece * update / links.upload + max(down, fan_out)),
    )


def _small_messages(rules: Rules, peers: int, exchange: float, seconds: float) -> float:
    """The bytes of a round's announcements, heads and statuses, which are the same in each direction."""
    announcements = 1 + min(peers, 1 + exchange / (BACKUP_SHARE * rules.grace_seconds))
    heads, statuses = 1 + seconds / heartbeat_seconds(rules), seconds / status_seconds(rules)
    to_each = SMALL_MESSAGE_BYTES * (announcements + heads + statuses) + STATUS_BYTES * statuses
    return min(peers, 2 * DEGREE) * (to_each + ID_BYTES * peers)


def _way(work: Workload, peers: int, links: Links, *, through_hub: bool) -> Way:
    update, compute = work.update_at(peers), work.compute_seconds(peers)
    sent, received, exchange = _exchange(update, peers, links, through_hub=through_hub)
    fitting = (
        size
        for size in range(2, MAX_UPDATES_PER_SEAL + 1)
        if size <= most_pending(work.payload_at(size))
        and _exchange(work.update_at(size), size, links, through_hub=through_hub)[2]
        <= work.compute_seconds(size)
    )
    seconds = max(compute, exchange) if work.rules.overlap else compute + exchange
    small = _small_messages(work.rules, peers, exchange, seconds)
    sent, received = sent + ACKNOWLEDGED_SHARE * received + small, received + small
    rounds, step = MONTH_SECONDS / seconds, peers * compute * work.tokens_per_second
    return Way(
        sent=round(sent),
        received=round(received),
        exchange_seconds=exchange,
        round_seconds=seconds,
        monthly_sent=round(sent * rounds),
        monthly_received=round(received * rounds),
        most_peers=max(fitting, default=1),
        step_tokens=round(step),
        tokens_per_second=step / seconds,
        seconds_to_finish=work.rules.rounds * seconds,
    )


def _ways(work: Workload, peers: int, links: Links) -> tuple[Way, Way | None]:
    """Without a hub, and with one."""
    hub = _way(work, peers, links, through_hub=True) if work.payload_bytes >= LEAST_HUB_BYTES else None
    return _way(work, peers, links, through_hub=False), hub


def _quickest(work: Workload, peers: int, links: Links) -> Way:
    return min(filter(None, _ways(work, peers, links)), key=lambda way: way.exchange_seconds)


def _recommend(work: Workload, peers: int, links: Links) -> tuple[Workload, dict[str, float]] | None:
    """Lengthens the rounds until the links can carry them, and compresses more if that is not enough.

    A step far larger than the host asked for wastes tokens, so then it compresses more first.
    """
    asked, most_willingly = work.rules.batch_tokens, MOST_GROWTH * work.compression
    while work.compression <= MOST_COMPRESSION:
        way = _quickest(work, peers, links)
        least = max(
            way.exchange_seconds / BUSIEST_LINK, (way.sent + way.received) * MONTH_SECONDS / links.monthly
        )
        while least <= LONGEST_ROUND_SECONDS and peers <= most_pending(work.payload_at(peers)):
            longer, settings = _with_rounds_of(least, work, peers, way)
            advised = _quickest(longer, peers, links)
            if advised.monthly_sent + advised.monthly_received <= links.monthly:
                if asked and advised.step_tokens > MOST_GROWTH * asked and work.compression < most_willingly:
                    break
                return longer, settings
            least *= LENGTHENING  # a longer round has more small messages
        work = replace(work, compression=2 * work.compression, payload_bytes=work.payload_bytes // 2)
    return None


def _with_rounds_of(least: float, work: Workload, peers: int, way: Way) -> tuple[Workload, dict[str, float]]:
    rules, compute = work.rules, max(work.compute_seconds(peers), least)
    seconds, tokens = (
        math.ceil(max(rules.round_seconds, compute)),
        math.ceil(compute * work.tokens_per_second),
    )
    grace = min(math.ceil(max(compute / 5, GRACE_EXCHANGES * way.exchange_seconds)), 15_000)
    settings: dict[str, float] = {
        "round_seconds": seconds,
        "grace_seconds": grace,
        "patience_seconds": math.ceil(max(2.5 * seconds, seconds + 4 * grace)),
    }
    if tokens > rules.token_cap:
        settings["token_cap"] = tokens
    if rules.batch_tokens:
        settings["batch_tokens"] = max(rules.batch_tokens, math.ceil(peers * least * work.tokens_per_second))
    return replace(work, rules=replace(rules, **settings)), settings


def _hubs_for(peers: int) -> int:
    """Where there are several, each peer takes a place at more than one."""
    places = MAX_LINKS["bootstrap"]
    return 1 if peers <= places else math.ceil(SOUGHT_BOOTSTRAPS * peers / places)


def plan(work: Workload, peers: int, links: Links) -> Plan:
    parameters, payload, blank = work.parameters, work.payload_bytes, bytes(32)
    rules = with_checkpoints(work.rules, parameters, payload)
    manifest = Manifest("", blank, rules, {}, {}, parameters, payload, blank, (), (), 4 * work.frozen)
    log = log_to_join(manifest, peers)
    gossip, hub = _ways(work, peers, links)
    advised, settings = _recommend(work, peers, links) or (None, {})
    recommended = _quickest(advised, peers, links) if advised else None
    first_download = PACKED_SHARE * 4 * (parameters + work.frozen) + log
    return Plan(
        parameters=parameters,
        peers=peers,
        update_bytes=work.payload_at(peers),
        checkpoint_bytes=4 * parameters,
        first_download_seconds=WIRE_SHARE * first_download / links.download,
        memory={
            one.name: {
                "gpu": int(
                    one.device_bytes * parameters + (one.device_bytes if one.is_streamed else 4) * work.frozen
                ),
                "host": one.host_bytes * parameters + 2 * work.frozen * one.is_streamed + PROCESS_BYTES,
                "cpu_alone": int(
                    one.bytes_on(is_gpu=False) * parameters
                    + (one.device_bytes if one.is_streamed else 4) * work.frozen
                )
                + PROCESS_BYTES,
            }
            for one in MEMORY_MODES
        },
        gossip=gossip,
        hub=hub,
        hub_upload_needed=peers * min(links.download, (peers - 1) * links.upload),
        hub_monthly_sent=peers * hub.monthly_received if hub else 0,
        hubs_needed=_hubs_for(peers) if hub else 0,
        settings=settings,
        compression=work.compression,
        compute_seconds=work.compute_seconds(peers),
        rounds=rules.rounds,
        peer_tokens_per_second=work.tokens_per_second,
        joiner_log_bytes=log,
        disk={
            "peer_least": needs_of(manifest, trains=True).disk,
            "peer": usual_disk(manifest, peers, trains=True),
            "bootstrap_least": needs_of(manifest, trains=False).disk,
            "bootstrap": usual_disk(manifest, peers, trains=False),
        },
        recommended=recommended,
        recommended_compression=advised.compression if advised else None,
        needs_hub=bool(advised) and recommended != _ways(advised or work, peers, links)[0],
    )
