"""A bootstrap's replay gives the bytes that a trainer saves."""

import pytest
import torch
from msgspec.structs import replace

from distro_swarm.optim import Compressor, Contribution, Layout, Recipe, apply_round, backend
from distro_swarm.protocol.errors import FormatError
from distro_swarm.protocol.standing import Standing
from distro_swarm.train import streamed_replay
from distro_swarm.train.streamed_replay import mapped, replayed
from distro_swarm.train.tensorfile import encode_tensors
from tests.ledger.builders import Run

RECIPE = Recipe.finetuning(compression=50, weight_decay=0.1)
SHAPES = {
    "tall": (700, 37),
    "wide": (20, 900),
    "conv": (300, 2, 3, 3),
    "norm": (9_001,),
    "one": (),
    "none": (0, 4),
}
LAYOUT = Layout(SHAPES, RECIPE)
MANIFEST = replace(
    Run().manifest,
    optimizer=RECIPE.to_wire(),
    parameters=LAYOUT.parameters,
    payload_bytes=LAYOUT.payload_bytes,
)


def draw():
    return {name: torch.randn(shape) for name, shape in SHAPES.items()}


@pytest.mark.parametrize("kernels", ["plain", "numba"])
@pytest.mark.parametrize("part", [1, 5_000, 10**6])
def test_parts_of_any_size_give_a_trainers_bytes(part, kernels, monkeypatch, tmp_path):
    monkeypatch.setattr(streamed_replay, "PART_ELEMENTS", part)
    torch.manual_seed(part)
    weights, rounds, compressor = draw(), [], Compressor(LAYOUT, torch.device("cpu"))
    first = b"".join(encode_tensors(weights))
    for number in range(1, 5):
        payloads = [compressor.compress(draw()) for _ in range(number - 1)] + [b"malformed"]
        apply_round(
            LAYOUT,
            weights,
            [Contribution(one, 5 + n, n) for n, one in enumerate(payloads)],
            RECIPE.rate(number, 6, number),
        )
        paths = [tmp_path / f"{number}-{n}" for n in range(len(payloads))]
        files = [mapped(path, path.write_bytes(one)) for path, one in zip(paths, payloads, strict=True)]
        rounds.append((number, 6, [Contribution(one, 5 + n, n) for n, one in enumerate(files)]))
    monkeypatch.setitem(backend._wanted, backend.CPU, kernels)

    assert (
        b"".join(replayed(MANIFEST, [first], [(*one, Standing()) for one in rounds]))
        == b"".join(encode_tensors(weights))
        != first
    )


@pytest.mark.parametrize(
    "pieces",
    [
        encode_tensors(draw(), torch.bfloat16),
        encode_tensors(draw() | {"more": torch.zeros(3)}),
        [b"".join(encode_tensors(draw()))[:-4]],
        encode_tensors({}),
    ],
    ids=["bf16", "larger", "cut short", "empty"],
)
def test_weights_that_do_not_fit_the_run_are_refused(pieces):
    with pytest.raises(FormatError):
        list(replayed(MANIFEST, pieces, []))
