"""Faults to inject into a node's process: pass one, through `functools.partial`, as `prepare`."""

import asyncio
import itertools
import time
from pathlib import Path

import torch

from distro_swarm.net.fetch.replies import Replies
from distro_swarm.net.overlay import Overlay
from distro_swarm.optim import Compressor
from distro_swarm.protocol import messages, release
from distro_swarm.train import prepare
from distro_swarm.train.learner import Learner
from distro_swarm.train.tasks.language import LanguageObjective
from distro_swarm.transport import link


def _wrap(owner, name, before):
    original = getattr(owner, name)

    def wrapped(*arguments, **keywords):
        before(*arguments)
        return original(*arguments, **keywords)

    setattr(owner, name, wrapped)


def together(*faults):
    for fault in faults:
        fault()


def paced(seconds=0.1):
    """Stands in for a real model's compute time, without using the processor."""
    _wrap(Learner, "compute", lambda *_: time.sleep(seconds))


def flipped_bit(round_):
    hits = itertools.count()

    def flip(learner, applying, _):
        if applying == round_ and next(hits) == 0:
            next(iter(learner.weights.values())).view(-1).view(torch.int32)[0] ^= 1

    _wrap(Learner, "apply", flip)


def failing_batches(most_samples, poisoned_calls):
    """A device that holds only so many samples, and gives some batches an infinite loss."""
    original, calls = LanguageObjective.loss, itertools.count()

    def loss(objective, batch):
        value, scored = original(objective, batch)
        if not torch.is_grad_enabled():
            return value, scored
        if scored > most_samples * objective.sample_tokens:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return value * (float("inf") if next(calls) in poisoned_calls else 1), scored

    LanguageObjective.loss = loss


def wrong_clock(offset, jump_every):
    """The wall clock is off by `offset`, first one way and then the other."""
    original, started = time.time, time.monotonic()
    time.time = lambda: original() + offset * (-1) ** int((time.monotonic() - started) / jump_every)


def other_version():
    release.THIS_RELEASE = release.FIRST_RELEASE


def no_peer_exchange():
    Overlay.referrals = lambda overlay: messages.Contacts((overlay.contact,))


def slow_upload(bytes_per_second, record):
    """Also notes in the file `record` how much was sent."""
    original = link.Link.write

    async def write(self, frames):
        await asyncio.sleep(len(frames) / bytes_per_second)
        await original(self, frames)
        with Path(record).open("a") as file:
            print(len(frames), file=file)

    link.Link.write = write


def without_origins():
    """For a host whose first weights must be downloaded."""
    prepare._sources = lambda *_: {}


def corrupt_chunks():
    original = Replies.plain

    def plain(self, id_):
        reply = original(self, id_)
        is_chunk = isinstance(reply, messages.Data) and self._blobs.has_chunk(id_)
        return messages.Data(reply.body[::-1]) if is_chunk else reply

    Replies.plain = plain
    paced()


def flipped_signs():
    _wrap(Compressor, "compress", lambda _, grads: [grad.neg_() for grad in grads.values()])
    paced()
