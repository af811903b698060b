"""Sizes of the built-in models. Free of torch, so that reading a run file is instant."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

BYTE_VOCABULARY = 256
MAX_CONTEXT = 1 << 17


class LlamaShape(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    layers: Annotated[int, Meta(ge=1, le=256)]
    width: Annotated[int, Meta(ge=2, le=1 << 15)]
    feed_forward: Annotated[int, Meta(ge=1, le=1 << 17)]
    heads: Annotated[int, Meta(ge=1, le=256)]
    vocabulary: Annotated[int, Meta(ge=2, le=1 << 20)]
    context: Annotated[int, Meta(ge=2, le=MAX_CONTEXT)]
    kv_heads: Annotated[int, Meta(ge=1, le=256)] | None = None  # None: one for each query head

    def __post_init__(self) -> None:
        if self.width % (2 * self.heads):
            raise ValueError(f"width ({self.width}) must be a multiple of twice the heads ({self.heads})")
        if self.kv_heads and self.heads % self.kv_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    @property
    def kv_width(self) -> int:
        """Of the keys, and of the values."""
        return (self.kv_heads or self.heads) * self.head_width

    @property
    def parameters(self) -> int:
        block = self.width * (2 * self.width + 2 * self.kv_width + 3 * self.feed_forward + 2)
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
    "llama-3b": LlamaShape(
        layers=24, width=3072, feed_forward=8192, heads=24, vocabulary=32_000, context=2048
    ),
    "llama-7b": LlamaShape(
        layers=32, width=4096, feed_forward=11_008, heads=32, vocabulary=32_000, context=2048
    ),
}


class UNetShape(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    image_size: Annotated[int, Meta(ge=4, le=1024)]
    channels: Literal[1, 3]
    layers: Annotated[int, Meta(ge=1, le=8)]  # residual blocks at each resolution
    widths: Annotated[
        tuple[Annotated[int, Meta(ge=8, le=4096, multiple_of=8)], ...], Meta(min_length=1, max_length=8)
    ]

    def __post_init__(self) -> None:
        if self.image_size % (step := 2 ** (len(self.widths) - 1)):
            raise ValueError(f"image_size ({self.image_size}) must be a multiple of {step}")


UNET_PRESETS = {
    "unet-tiny": UNetShape(image_size=16, channels=3, layers=1, widths=(32, 64)),
    "unet-32": UNetShape(image_size=32, channels=3, layers=2, widths=(64, 128, 128)),
    "unet-64": UNetShape(image_size=64, channels=3, layers=2, widths=(128, 256, 256, 512)),
}
PRESET_NAMES = (*PRESETS, *UNET_PRESETS)
