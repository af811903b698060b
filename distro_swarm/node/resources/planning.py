"""What a run would take of its peers, worked out before it exists. docs/home-hardware.md has the method."""

import math

import msgspec

from ...net.gossip.gossip import most_pending
from ...net.overlay import MAX_LINKS, SOUGHT_BOOTSTRAPS
from ...protocol.limits import MAX_UPDATES_PER_SEAL, PIECE_BYTES
from ...train.compute.memory_modes import MEMORY_MODES
from .budget import PROCESS_BYTES, RECORD_BYTES

WIRE_SHARE = 1.06  # TCP, encryption and framing
HUB_SLACK = 1.15  # an exchange against its slowest link's time
HUB_SHARE_OF_BOTH = 0.88  # and against its upload's and download's together, which overlap little
GOSSIP_SLACK = 1.3
GRACE_EXCHANGES = 1.5
MONTH_SECONDS = 30 * 86_400


class Links(msgspec.Struct, frozen=True):
    """In bytes a second."""

    upload: float
    download: float
    hub_upload: float | None


class Way(msgspec.Struct, frozen=True):
    """One way to exchange a round. Traffic is one peer's, in bytes."""

    sent: int
    received: int
    exchange_seconds: float
    round_seconds: float
    monthly_sent: int
    monthly_received: int
    most_peers: int  # before the network, and not compute, sets the pace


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
    settings: dict[str, float]  # for the run file's [swarm]
    compression: float = 0
    compute_seconds: float = 0


def _exchange(update: float, peers: int, links: Links, *, through_hub: bool) -> tuple[float, float, float]:
    received = (peers - 1) * update
    if not through_hub:
        return received, received, GOSSIP_SLACK * received / min(links.upload, links.download)
    fan_out = peers * received / links.hub_upload if links.hub_upload else 0
    up, down = update / links.upload, received / links.download
    return update, received, max(HUB_SLACK * max(up, down, fan_out), HUB_SHARE_OF_BOTH * (up + down))


def _way(payload: int, peers: int, links: Links, compute_seconds: float, *, through_hub: bool) -> Way:
    update = WIRE_SHARE * (payload + RECORD_BYTES)
    sent, received, seconds = _exchange(update, peers, links, through_hub=through_hub)
    sizes = range(2, min(MAX_UPDATES_PER_SEAL, most_pending(payload)) + 1)
    fitting = (n for n in sizes if _exchange(update, n, links, through_hub=through_hub)[2] <= compute_seconds)
    rounds = MONTH_SECONDS / (round_seconds := max(compute_seconds, seconds))
    monthly = round(sent * rounds), round(received * rounds)
    return Way(round(sent), round(received), seconds, round_seconds, *monthly, max(fitting, default=1))


def _hubs_for(peers: int) -> int:
    """Where there are several, each peer takes a place at more than one."""
    places = MAX_LINKS["bootstrap"]
    return 1 if peers <= places else math.ceil(SOUGHT_BOOTSTRAPS * peers / places)


def plan(parameters: int, compression: float, peers: int, links: Links, compute_seconds: float) -> Plan:
    payload = int(2 * parameters / compression)
    gossip = _way(payload, peers, links, compute_seconds, through_hub=False)
    hub = _way(payload, peers, links, compute_seconds, through_hub=True) if payload > PIECE_BYTES else None
    best = min(filter(None, (hub, gossip)), key=lambda way: way.exchange_seconds)
    seconds = min(math.ceil(best.round_seconds), 20_000)
    grace = min(math.ceil(max(seconds / 5, GRACE_EXCHANGES * best.exchange_seconds)), 15_000)
    return Plan(
        parameters=parameters,
        peers=peers,
        update_bytes=payload,
        checkpoint_bytes=4 * parameters,
        first_download_seconds=WIRE_SHARE * 4 * parameters / links.download,
        memory={
            one.name: {
                "gpu": one.device_bytes * parameters,
                "host": one.host_bytes * parameters + PROCESS_BYTES,
                "cpu_alone": one.bytes_on(is_gpu=False) * parameters + PROCESS_BYTES,
            }
            for one in MEMORY_MODES
        },
        gossip=gossip,
        hub=hub,
        hub_upload_needed=peers * min(links.download, (peers - 1) * links.upload),
        hub_monthly_sent=peers * hub.monthly_received if hub else 0,
        hubs_needed=_hubs_for(peers) if hub else 0,
        settings={
            "round_seconds": seconds,
            "grace_seconds": grace,
            "patience_seconds": math.ceil(max(2.5 * seconds, seconds + 4 * grace)),
        },
        compression=compression,
        compute_seconds=compute_seconds,
    )
