"""Notes where a new run's weights came from, and makes them again from that on another node."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import cast

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ..protocol.errors import FormatError
from ..protocol.origin import FILE, REPOSITORY, Filled, HubTensor, Noise, Origin, Source, TensorOrigin
from .tensorfile import DTYPE_NAMES, DTYPES, encode_header, encode_values, stored_order

NOISE_STD = math.sqrt(4 * (256**2 - 1) / 12)  # of the sum of four random bytes
STRIP = 1 << 20  # values made at a time
SAMPLED = 64  # values by which a tensor is looked up
RANDOM_LAYERS = ("Linear", "Embedding", "Conv1D", "Conv2d")  # whose first weights are independent draws


def _noise(source: Noise, count: int) -> Iterator[Tensor]:
    """Integers and one rounding, so the bits are the same on any machine."""
    stream = Cipher(algorithms.AES(source.seed), modes.CTR(bytes(16))).encryptor()
    for start in range(0, count, STRIP):
        random = np.frombuffer(stream.update(bytes(4 * min(STRIP, count - start))), np.uint8)
        sums = random[0::4].astype(np.int16) + random[1::4] + random[2::4] + random[3::4]
        yield torch.from_numpy((sums - 510).astype(np.float32) * np.float32(source.scale))


@torch.no_grad()
def seed_weights(model: nn.Module) -> dict[str, Source]:
    """Draws the model's random weights again, with the same spread, from seeds that torch picks."""
    sources: dict[str, Source] = {}
    for name, parameter in model.named_parameters():
        layers = type(model.get_submodule(name.rpartition(".")[0])).__mro__
        if parameter.numel() < 2 or not any(layer.__name__ in RANDOM_LAYERS for layer in layers):
            continue
        std, mean = map(float, torch.std_mean(parameter))
        if std and abs(mean) < 6 * std / math.sqrt(parameter.numel()):
            seed = bytes(torch.randint(256, (32,)).tolist())
            sources[name] = noise = Noise(seed, float(f"{std / NOISE_STD:.3g}"))
            for strip, values in zip(
                parameter.view(-1).split(STRIP), _noise(noise, parameter.numel()), strict=True
            ):
                strip.copy_(values)
    return sources


def _cached(repository: str, revision: str, file: str) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # a name that the Hub would not allow
        if isinstance(path := try_to_load_from_cache(repository, file, revision=revision), str):
            return path
    return None


def _sample(tensor: Tensor) -> tuple[object, ...]:
    return tuple(tensor.shape), tensor.detach().reshape(-1)[:SAMPLED].double().numpy().tobytes()


def hub_sources(repository: str, tensors: Mapping[str, Tensor]) -> dict[str, Source]:
    """Finds tensors in that model's cached files by their values, since loading and LoRA rename them."""
    config = re.match(REPOSITORY, repository) and _cached(repository, "main", "config.json")
    wanted: dict[tuple[object, ...], list[str]] = {}
    for name, tensor in tensors.items():
        wanted.setdefault(_sample(tensor), []).append(name)
    sources: dict[str, Source] = {}
    for path in sorted(Path(config).parent.glob("model*.safetensors")) if config else ():
        with safe_open(path, "pt") as file:
            for key in file.keys() if re.match(FILE, path.name) else ():
                stored = file.get_tensor(key)
                for name in wanted.get(_sample(stored), ()):
                    if torch.equal(stored.to(tensors[name].dtype), tensors[name]):
                        sources[name] = HubTensor(repository, path.parent.name, path.name, key)
    return sources


def origin_of(
    blob: bytes, tensors: Mapping[str, Tensor], dtype: torch.dtype | None, sources: Mapping[str, Source]
) -> Origin | None:
    """For the blob that `encode_tensors` makes. None if it would spare less than half of the download."""
    if 2 * sum(tensors[name].numel() for name in sources.keys() & tensors) <= sum(
        map(Tensor.numel, tensors.values())
    ):
        return None
    described = []
    for name in stored_order(tensors, dtype):
        tensor, source = tensors[name].detach(), sources.get(name)
        if source is None and tensor.numel() and abs(value := float(tensor.reshape(-1)[0])) < 1e30:
            source = Filled(value) if bool((tensor == value).all()) else None
        described.append(TensorOrigin(name, DTYPE_NAMES[dtype or tensor.dtype], tuple(tensor.shape), source))
    return Origin(blob, tuple(described))


class HubFiles:
    """The user's own Hugging Face cache, and the Hub itself only if they allow it."""

    def __init__(self, *, may_download: bool) -> None:
        self._may_download = may_download
        self._paths: dict[tuple[str, str, str], str | None] = {}
        self.problem = ""  # with a download

    def path(self, source: HubTensor) -> str | None:
        place = source.repository, source.revision, source.file
        if place not in self._paths and find_spec("huggingface_hub"):
            path = _cached(*place) or _cached(source.repository, "main", source.file)
            self._paths[place] = path or (self._download(source) if self._may_download else None)
        return self._paths.get(place)

    def _download(self, source: HubTensor) -> str | None:
        from huggingface_hub import hf_hub_download

        try:
            return hf_hub_download(source.repository, source.file, revision=source.revision)
        except Exception as error:  # the client passes on those of every library below it
            self.problem = f"Could not get {source.repository} from Hugging Face: {error!s:.200}"
            return None

    def tensor(self, source: HubTensor, shape: tuple[int, ...]) -> Tensor | None:
        if path := self.path(source):
            with suppress(SafetensorError, OSError), safe_open(path, "pt") as file:
                if tuple(file.get_slice(source.key).get_shape()) == shape:
                    return cast(Tensor, file.get_tensor(source.key))
        return None


def recreated(origin: Origin, size: int, hub: HubFiles, unit: int = 1) -> Iterator[bytes]:
    """A blob of that size, in pieces, with zeros for what cannot be had. Raises `FormatError`."""
    if not all(one.dtype in DTYPES for one in origin.tensors):
        raise FormatError("an origin names an unknown type")
    header = encode_header(((one.name, DTYPES[one.dtype], one.shape) for one in origin.tensors), unit)
    if len(header) + sum(math.prod(one.shape) * DTYPES[one.dtype].itemsize for one in origin.tensors) != size:
        raise FormatError("an origin is not of its blob's size")
    yield header
    for one in origin.tensors:
        for values in _values(one, hub):
            yield from encode_values(values, DTYPES[one.dtype])


def _values(one: TensorOrigin, hub: HubFiles) -> Iterator[Tensor]:
    count, source = math.prod(one.shape), one.source
    if isinstance(source, Noise):
        yield from _noise(source, count)
    elif isinstance(source, HubTensor) and (stored := hub.tensor(source, one.shape)) is not None:
        yield stored
    else:
        value = source.value if isinstance(source, Filled) else 0.0
        for start in range(0, count, STRIP):
            yield torch.full((min(STRIP, count - start),), value, dtype=torch.float64)
