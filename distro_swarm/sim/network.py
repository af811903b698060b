"""Simulated links. Like TCP they keep order, turn loss into delay, and go quiet in a partition."""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import dataclass, field
from random import Random

from ..core import events
from ..net.neighbours import Dial, Drop, LinkAction, Send
from ..net.outbox import Outbox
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
        case messages.Data(body, payload):
            return len(body) + len(payload)
        case messages.Have(ids) | messages.Want(ids) | messages.GetSeals(ids):
            return 34 * len(ids)
        case messages.Seals(seals):
            return sum(150 + 34 * len(seal.updates) for seal in seals)
        case messages.Contacts(contacts):
            return 250 * len(contacts)
    return 50


@dataclass(eq=False)
class End:
    """One side of a link."""

    machine: Machine
    outbox: Outbox
    other: End = field(init=False)
    inbox: deque[messages.Message | None] = field(default_factory=deque)  # None: the other side closed
    arrival: float = 0.0  # of the last message sent to this end


@dataclass
class Port:
    ends: dict[bytes, End] = field(default_factory=dict)
    with_mail: dict[End, None] = field(default_factory=dict)
    upload_free_at: float = 0.0
    download_free_at: float = 0.0
    is_pump_due: bool = False
    sent: int = 0
    received: int = 0


class Network:
    def __init__(self, clock: Clock, random: Random, machines: dict[bytes, Machine]) -> None:
        self._clock, self._random, self._machines = clock, random, machines
        self.ports: dict[Machine, Port] = defaultdict(Port)
        self._sides: dict[Machine, int] = {}

    def split(self, sides: dict[Machine, int]) -> None:
        """Machines reach only their own side; an empty map heals."""
        self._sides = sides
        for port in list(self.ports.values()):
            for end in list(port.ends.values()):
                for _ in end.inbox:
                    self._clock.at(max(end.arrival, self._clock.now + RETRANSMIT_SECONDS), self._deliver, end)

    def _reaches(self, one: Machine, other: Machine) -> bool:
        return self._sides.get(one, 0) == self._sides.get(other, 0)

    def _is_open(self, end: End) -> bool:
        return self.ports[end.machine].ends.get(end.other.machine.identity.key) is end

    def perform(self, machine: Machine, action: LinkAction) -> None:
        port = self.ports[machine]
        if isinstance(action, Dial):
            target = self._machines[action.peer]
            machine.later(
                4 * (machine.hardware.delay + target.hardware.delay), self._connect, machine, target
            )
        elif end := port.ends.get(action.peer):
            if isinstance(action, Drop):
                machine.world.trace(machine, f"drops {end.other.machine.name}: {action.reason}")
                self._close(end)
            elif isinstance(action, Send):
                end.outbox.push(action.item)
                port.with_mail[end] = None

    def _connect(self, machine: Machine, target: Machine) -> None:
        key, target_key = machine.identity.key, target.identity.key
        ended = events.DialEnded(target_key)
        if not self._reaches(machine, target) or target.paused is not None or target.hardware.is_behind_nat:
            machine.later(DIAL_TIMEOUT_SECONDS, machine.handle, ended)
        elif not (machine.core and target.core) or target_key in self.ports[machine].ends:
            machine.handle(ended)
        elif reason := target.core.gate.refusal(key, machine.config.admission):
            machine.handle(events.LinkUp(target_key, True, target.config.admission))
            machine.handle(events.Received(target_key, messages.Refused(reason)))
        elif machine.core.gate.refusal(target_key, target.config.admission):
            machine.handle(ended)
        elif not target.core.overlay.admits(key, target.now):
            machine.handle(events.Discovered(target.core.overlay.referrals().contacts))
            machine.handle(ended)
        else:
            if replaced := self.ports[target].ends.get(key):
                self._close(replaced)
            near, far = End(machine, Outbox(machine.core.answer)), End(target, Outbox(target.core.answer))
            near.other, far.other = far, near
            self.ports[machine].ends[target_key], self.ports[target].ends[key] = near, far
            machine.handle(events.LinkUp(target_key, True, target.config.admission))
            target.handle(events.LinkUp(key, False, machine.config.admission))

    def _close(self, end: End, *, silently: bool = False) -> None:
        del self.ports[end.machine].ends[end.other.machine.identity.key]
        if not silently:
            self._carry(end, None, self._clock.now)

    def cut_all(self, machine: Machine, *, silently: bool) -> None:
        for end in list(self.ports[machine].ends.values()):
            self._close(end, silently=silently)

    def pump(self, machine: Machine) -> None:
        """Shares the machine's uplink among its links, a message at a time."""
        port, now = self.ports[machine], self._clock.now
        while port.with_mail and machine.paused is None:
            if port.upload_free_at > now + BUFFERED_SECONDS:
                if not port.is_pump_due:
                    port.is_pump_due = True
                    self._clock.at(port.upload_free_at, self._pump_again, machine)
                return
            del port.with_mail[end := next(iter(port.with_mail))]
            if self._is_open(end) and (message := end.outbox.pop()):
                port.with_mail[end] = None
                size = size_of(message) + OVERHEAD_BYTES
                started = max(now, port.upload_free_at)
                port.upload_free_at = started + size / machine.hardware.upload
                far = self.ports[end.other.machine]
                far.download_free_at = (
                    max(started, far.download_free_at) + size / end.other.machine.hardware.download
                )
                port.sent, far.received = port.sent + size, far.received + size
                self._carry(end, message, max(port.upload_free_at, far.download_free_at))

    def _pump_again(self, machine: Machine) -> None:
        self.ports[machine].is_pump_due = False
        self.pump(machine)

    def _carry(self, end: End, message: messages.Message | None, leaves_at: float) -> None:
        near, far = end.machine.hardware, end.other.machine.hardware
        delay = (near.delay + far.delay) * (1 + self._random.random() / 4)
        while self._random.random() < max(near.loss, far.loss):
            delay += RETRANSMIT_SECONDS
        end.other.arrival = max(end.other.arrival, leaves_at + delay)
        end.other.inbox.append(message)
        self._clock.at(end.other.arrival, self._deliver, end.other)

    def _deliver(self, end: End) -> None:
        if end.inbox and self._reaches(end.machine, end.other.machine):
            end.machine.when_running(end.machine.core, self._receive, end, end.inbox.popleft())

    def _receive(self, end: End, message: messages.Message | None) -> None:
        peer = end.other.machine.identity.key
        if not self._is_open(end):
            return
        if message is None:
            self._close(end, silently=True)
            end.machine.handle(events.LinkDown(peer))
        else:
            end.machine.handle(events.Received(peer, message))
