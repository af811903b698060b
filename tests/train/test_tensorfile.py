import pytest
import safetensors.torch
import torch

from distro_swarm.protocol.errors import FormatError
from distro_swarm.train.tensorfile import decode_tensors, encode_tensors, read_tensors


@pytest.fixture
def tensors():
    return {
        "matrix": torch.randn(3, 5).T,
        "long": torch.randn(1_100_000).bfloat16(),
        "count": torch.tensor(7),
        "mask": torch.tensor([True, False, True]),
        "empty": torch.zeros(0, 2),
    }


def test_the_safetensors_library_reads_ours_and_we_read_its(tensors):
    torch.testing.assert_close(safetensors.torch.load(b"".join(encode_tensors(tensors))), tensors)
    theirs = safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()})
    filled = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    decode_tensors((theirs[start : start + 999] for start in range(0, len(theirs), 999)), filled)
    torch.testing.assert_close(filled, tensors, rtol=0, atol=0)


def test_the_bytes_do_not_depend_on_order(tensors):
    assert list(encode_tensors(tensors)) == list(encode_tensors(dict(reversed(tensors.items()))))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: data + b"x", "left over"),
        (lambda data: b"\xff" * 8 + data[8:], "header is too large"),
        (lambda data: data.replace(b'"w"', b'"v"'), "has no tensor"),
        (lambda data: data.replace(b"[2,3]", b"[3,2]"), "has shape"),
        (lambda data: data.replace(b"F32", b"F33"), "unknown type"),
        (lambda data: data.replace(b"[0,24]", b"[4,28]"), "misplaced"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(damage, message):
    data = b"".join(encode_tensors({"w": torch.ones(2, 3)}))
    with pytest.raises(FormatError, match=message):
        decode_tensors([damage(data)], {"w": torch.zeros(2, 3)})


def test_a_header_cannot_ask_for_more_memory_than_the_file_holds():
    data = b"".join(encode_tensors({"w": torch.ones(2, 3)})).replace(b"[2,3]", b"[999]")
    with pytest.raises(FormatError, match="does not fit"):
        read_tensors([data], len(data))
