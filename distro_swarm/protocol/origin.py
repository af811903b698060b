"""Where a blob of weights came from, so that a node can make it again and need not download it.

An origin is only a hint: a node keeps a chunk that it has made only if the blob lists that chunk's hash.
"""

from typing import Annotated

from msgspec import Meta

from .codec import Count, Hash, Struct
from .limits import MAX_LIST_LENGTH

Key = Annotated[str, Meta(max_length=400)]
Number = Annotated[float, Meta(ge=-1e30, le=1e30)]

# These become parts of a path or a URL, so they allow no other folder or host.
REPOSITORY = r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,95}(/[A-Za-z0-9][A-Za-z0-9._-]{0,95})?\Z"
FILE = r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,99}\.safetensors\Z"


class Filled(Struct, frozen=True, tag="filled"):
    value: Number


class Noise(Struct, frozen=True, tag="noise"):
    """Each value is `scale` × (the sum of four bytes from the seed's stream − 510)."""

    seed: Hash
    scale: Number


class HubTensor(Struct, frozen=True, tag="hub"):
    """A tensor of a model on the Hugging Face Hub."""

    repository: Annotated[str, Meta(pattern=REPOSITORY)]
    revision: Annotated[str, Meta(pattern=r"\A[0-9a-f]{40}\Z")]
    file: Annotated[str, Meta(pattern=FILE)]
    key: Key


Source = Filled | Noise | HubTensor


class TensorOrigin(Struct, frozen=True):
    name: Key
    dtype: Annotated[str, Meta(max_length=8)]  # as safetensors names it
    shape: Annotated[tuple[Count, ...], Meta(max_length=8)]
    source: Source | None


class Origin(Struct, frozen=True):
    blob: Hash
    tensors: Annotated[tuple[TensorOrigin, ...], Meta(max_length=MAX_LIST_LENGTH)]
