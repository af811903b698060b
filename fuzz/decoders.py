"""Fuzzes every decoder that reads a stranger's bytes. `make fuzz` runs it; it takes libFuzzer's flags.

A decoder may return a value, or raise `FormatError` or `UserError`. Anything else is a finding.
"""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris
import torch

with atheris.instrument_imports(include=["distro_swarm"]):
    from distro_swarm.optim import Contribution, Layout, Recipe, apply_round
    from distro_swarm.optim.probe import probe_of
    from distro_swarm.protocol import messages
    from distro_swarm.protocol.address import parse_addresses
    from distro_swarm.protocol.admission import Token
    from distro_swarm.protocol.blob import BlobIndex
    from distro_swarm.protocol.data import Catalog
    from distro_swarm.protocol.errors import FormatError, UserError
    from distro_swarm.protocol.manifest import Manifest
    from distro_swarm.protocol.records import Checkpoint, Seal, Update
    from distro_swarm.train.data.shards import decode_shard, encode_shard
    from distro_swarm.train.spec import LoopSpec, TaskSpec
    from distro_swarm.train.tensorfile import decode_tensors, encode_tensors

from distro_swarm.optim import Compressor

SAMPLES = sorted(Path(__file__).parents[1].glob("tests/formats/v*/samples.json"))
LAYOUT = Layout({"weight": (64, 40)}, Recipe.pretraining(compression=40))
WEIGHTS = {"weight": torch.zeros(64, 40)}


def manifest(data):
    decoded = Manifest.decode(data)
    with suppress(FormatError):
        Recipe.from_wire(decoded.optimizer)
    TaskSpec.of(decoded)


def payload(data):
    weights = {"weight": torch.zeros(64, 40)}
    apply_round(LAYOUT, weights, [Contribution(data, 1, 0)], 0.01)
    assert weights["weight"].isfinite().all()
    probe_of(LAYOUT, data)


TARGETS = [
    Catalog.decode,
    messages.decode_message,
    messages.decode_hello,
    manifest,
    *(kind.decode for kind in (Update, Seal, Checkpoint, BlobIndex, messages.Listing)),
    payload,
    lambda data: decode_shard([data]),
    lambda data: decode_tensors(iter([data]), WEIGHTS),
    lambda data: parse_addresses([data.decode(errors="replace")]),
    lambda data: Token.from_text(data.decode(errors="replace")),
]


def try_one(data):
    if data:
        with suppress(FormatError, UserError):
            TARGETS[data[0] % len(TARGETS)](data[1:])


def seeds():
    import msgspec

    stored = [
        (name, bytes.fromhex(text)) for path in SAMPLES for name, text in json.loads(path.read_text()).items()
    ]
    samples = dict(stored)
    task, recipe = TaskSpec(LoopSpec()).to_wire(), LAYOUT.recipe.to_wire()
    return [
        *(data for _, data in stored),
        msgspec.structs.replace(Manifest.decode(samples["Manifest"]), task=task, optimizer=recipe).encode(),
        Compressor(LAYOUT, "cpu").compress({"weight": torch.randn(64, 40)}),
        encode_shard(torch.arange(9, dtype=torch.uint8).numpy()),
        b"".join(encode_tensors(WEIGHTS)),
        messages.Contact.decode(samples["Contact"]).addresses[0].encode(),
        Token.decode(samples["Token"]).to_text().encode(),
    ]


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            for target in range(len(TARGETS)):
                (Path(corpus) / f"{number}-{target}").write_bytes(bytes([target]) + seed)
        atheris.Setup([*sys.argv, corpus], try_one)
        atheris.Fuzz()
