"""Sizes of the built-in Llama. Free of torch, so that reading a run file is instant."""

from typing import Annotated

import msgspec
from msgspec import Meta

BYTE_VOCABULARY = 256
MAX_CONTEXT = 1 << 17


class LlamaShape(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    layers: Annotated[int, Meta(ge=1, le=256)]
    width: Annotated[int, Meta(ge=2, le=1 << 15)]
    feed_forward: Annotated[int, Meta(ge=1, le=1 << 17)]
    heads: Annotated[int, Meta(ge=1, le=256)]
    vocabulary: Annotated[int, Meta(ge=2, le=1 << 20)]
    context: Annotated[int, Meta(ge=2, le=MAX_CONTEXT)]

    def __post_init__(self) -> None:
        if self.width % (2 * self.heads):
            raise ValueError(f"width ({self.width}) must be a multiple of twice the heads ({self.heads})")

    @property
    def parameters(self) -> int:
        block = self.width * (4 * self.width + 3 * self.feed_forward + 2)
        return self.layers * block + self.width * (2 * self.vocabulary + 1)


PRESETS = {
    "tiny": LlamaShape(layers=2, width=128, feed_forward=384, heads=4, vocabulary=256, context=64),
    "small": LlamaShape(layers=4, width=256, feed_forward=768, heads=4, vocabulary=256, context=256),
    "llama-20m": LlamaShape(layers=8, width=384, feed_forward=1024, heads=6, vocabulary=8192, context=512),
    "llama-150m": LlamaShape(
        layers=12, width=768, feed_forward=2560, heads=12, vocabulary=32_000, context=1024
    ),
    "llama-1.2b": LlamaShape(
        layers=16, width=2048, feed_forward=8192, heads=8, vocabulary=32_000, context=2048
    ),
}
