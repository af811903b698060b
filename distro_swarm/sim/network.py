"""Simulated links. Like TCP they keep order, turn loss into delay, and go quiet in a partition."""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import dataclass, field
from random import Random

from ..core import events
from ..net.link_scheduler import OVERFLOW, LinkSchedule, LinkScheduler
from ..net.neighbours import Admit, Decline, Dial, Drop, LinkAction, Send
from ..protocol import messages
from .clock import Clock
from .machine import Machine

DIAL_TIMEOUT_SECONDS = 4.0
RETRANSMIT_SECONDS = 0.25
BUFFERED_SECONDS = 0.02
OVERHEAD_BYTES = 120  # TCP, encryption and framing


def size_of(message: messages.Message) -> int:
    """An estimate: encoding every message would double the cost of a run."""
    match message:
        case messages.Data(body, payload) | messages.Streamed(_, body, payload):
            return OVERHEAD_BYTES + len(body) + len(payload)
        case messages.Packed(body):
            return OVERHEAD_BYTES + len(body)
        case messages.Have(ids) | messages.Want(ids) | messages.GetSeals(ids):
            return OVERHEAD_BYTES + 34 * len(ids)
        case messages.Seals(seals):
            return OVERHEAD_BYTES + sum(150 + 34 * len(seal.updates) for seal in seals)
        case messages.Contacts(contacts):
            return OVERHEAD_BYTES + 250 * len(contacts)
    return OVERHEAD_BYTES + 50


@dataclass(eq=False)
class End:
    """One side of a link."""

    machine: Machine
    schedule: LinkSchedule
    other: End = field(init=False)
    inbox: deque[messages.Message | None] = field(default_factory=deque)  # None: the other side closed
    arrival: float = 0.0  # of the last message sent to this end
    read_at: float = 0.0  # it reads nothing before this
    write_at: float = 0.0
    writing: messages.Message | None = None
    unwritten: int = 0  # bytes of that


@dataclass
class Port:
    scheduler: LinkScheduler = field(default_factory=LinkScheduler)
    ends: dict[bytes, End] = field(default_factory=dict)
    with_mail: dict[End, float] = field(default_factory=dict)  # and from when each may write
    upload_free_at: float = 0.0
    download_free_at: float = 0.0
    pump_at: float = 0.0
    sent: int = 0
    received: int = 0


class Network:
    def __init__(self, clock: Clock, random: Random, machines: dict[bytes, Machine]) -> None:
        self._clock, self._random, self._machines = clock, random, machines
        self.ports: dict[Machine, Port] = defaultdict(Port)
        self._sides: dict[Machine, int] = {}
        self.bans: list[tuple[Machine, Machine, str]] = []  # by whom, of whom and why

    def split(self, sides: dict[Machine, int]) -> None:
        """Machines reach only their own side; an empty map heals."""
        self._sides = sides
        for port in list(self.ports.values()):
            for end in list(port.ends.values()):
                for _ in end.inbox:
                    self._clock.at(max(end.arrival, self._clock.now + RETRANSMIT_SECONDS), self._deliver, end)

    @property
    def is_split(self) -> bool:
        return bool(self._sides)

    def _reaches(self, one: Machine, other: Machine) -> bool:
        return self._sides.get(one, 0) == self._sides.get(other, 0)

    def _is_open(self, end: End) -> bool:
        return self.ports[end.machine].ends.get(end.other.machine.identity.key) is end

    def perform(self, machine: Machine, action: LinkAction) -> None:
        port = self.ports[machine]
        end = port.ends.get(action.peer)
        match action:
            case Send(_, item) if end:
                end.schedule.push(item)
                port.with_mail[end] = end.write_at
            case Drop(_, reason, is_ban) if end:
                self.bans += [(machine, end.other.machine, reason)] * is_ban
                machine.world.trace(machine, f"drops {end.other.machine.name}: {reason}")
                self._close(end)
            case Dial(peer):
                target = self._machines[peer]
                round_trip = 2 * (machine.hardware.delay + target.hardware.delay)
                machine.later(2 * round_trip, self._connect, machine, target)
            case Admit(peer):
                if end:
                    self._close(end)
                port.ends[peer] = self._greeted
            case Decline(_, replies):
                for reply in (*replies, None):
                    self._carry(self._greeted, reply, self._clock.now)

    def _connect(self, machine: Machine, target: Machine) -> None:
        ended = events.DialEnded(target.identity.key)
        if not self._reaches(machine, target) or target.paused is not None or target.hardware.is_behind_nat:
            machine.later(DIAL_TIMEOUT_SECONDS, machine.handle, ended)
        elif not target.core:
            machine.handle(ended)
        else:
            near, far = (End(one, LinkSchedule(self.ports[one].scheduler)) for one in (machine, target))
            near.other, far.other = far, near
            for end in (near, far):
                self._greeted, other = end, end.other.machine
                hello = messages.Hello.of(other.world.manifest, other.config.admission)
                end.machine.handle(events.Greeted(other.identity.key, end is near, hello))

    def _close(self, end: End, *, silently: bool = False) -> None:
        del self.ports[end.machine].ends[end.other.machine.identity.key]
        if not silently:
            self._carry(end, None, self._clock.now)

    def cut_all(self, machine: Machine, *, silently: bool) -> None:
        for end in list(self.ports[machine].ends.values()):
            self._close(end, silently=silently)

    def pump(self, machine: Machine) -> None:
        """Shares the machine's uplink among its links, a write at a time."""
        port, now = self.ports[machine], self._clock.now
        while port.with_mail and machine.paused is None:
            end = min(port.with_mail, key=port.with_mail.__getitem__)
            if port.with_mail[end] > now or port.upload_free_at > now + BUFFERED_SECONDS:
                due = max(port.with_mail[end], port.upload_free_at)
                if not now < port.pump_at <= due:
                    port.pump_at = due
                    self._clock.at(due, self.pump, machine)
                return
            del port.with_mail[end]
            if self._is_open(end):
                self._write(port, end, now)

    def _write(self, port: Port, end: End, now: float) -> None:
        if end.schedule.has_overflowed:
            self._close(end)
            end.machine.handle(events.LinkDown(end.other.machine.identity.key, True, OVERFLOW))
        elif message := end.writing or end.schedule.pop(now):
            unwritten, far = end.unwritten or size_of(message), self.ports[end.other.machine]
            size, wait = end.schedule.book_write(unwritten, now)
            started = max(now, port.upload_free_at)
            port.upload_free_at = started + size / end.machine.hardware.upload
            download_seconds = size / end.other.machine.hardware.download
            far.download_free_at = max(started, far.download_free_at) + download_seconds
            port.sent, far.received = port.sent + size, far.received + size
            port.with_mail[end] = end.write_at = now + wait
            end.writing, end.unwritten = message if size < unwritten else None, unwritten - size
            if not end.unwritten:
                self._carry(end, message, max(end.write_at, port.upload_free_at, far.download_free_at))
        elif retry_seconds := end.schedule.retry_seconds:
            port.with_mail[end] = now + retry_seconds

    def _carry(self, end: End, message: messages.Message | None, leaves_at: float) -> None:
        near, far = end.machine.hardware, end.other.machine.hardware
        delay = (near.delay + far.delay) * (1 + self._random.random() / 4)
        while self._random.random() < max(near.loss, far.loss):
            delay += RETRANSMIT_SECONDS
        end.other.arrival = max(end.other.arrival, leaves_at + delay)
        end.other.inbox.append(message)
        self._clock.at(end.other.arrival, self._deliver, end.other)

    def _deliver(self, end: End) -> None:
        if end.read_at > self._clock.now:
            self._clock.at(end.read_at, self._deliver, end)
        elif end.inbox and self._reaches(end.machine, end.other.machine):
            end.machine.when_running(end.machine.core, self._receive, end, end.inbox.popleft())

    def _receive(self, end: End, message: messages.Message | None) -> None:
        peer = end.other.machine.identity.key
        if not self._is_open(end):
            return
        if message is None:
            self._close(end, silently=True)
            end.machine.handle(events.LinkDown(peer))
        else:
            now, link = self._clock.now, end.schedule
            end.read_at = now + max(link.book_read(size_of(message), now), link.book_message(message, now))
            end.machine.handle(events.Received(peer, message))
