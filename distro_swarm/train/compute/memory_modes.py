"""Where a peer keeps what, chosen from the memory at hand. The agreed weights are fp32 in every case."""

from dataclasses import dataclass, replace

HEADROOM = 1.25  # for activations


@dataclass(frozen=True)
class MemoryMode:
    name: str
    device_bytes: float  # per trained parameter, like the next
    host_bytes: int
    is_narrow: bool = False  # the look-ahead and the gradients have 16 bits
    is_lean: bool = False  # a bf16 momentum, and no recent gradients
    is_split: bool = False  # the weights stay in host memory
    is_offloaded: bool = False  # and so does the momentum
    is_streamed: bool = False

    def bytes_on(self, *, is_gpu: bool) -> float:
        return self.device_bytes + (0 if is_gpu or self.is_streamed else self.host_bytes)


# Weights 4, the look-ahead 4, gradients 4, the momentum 6; a copy for undoing rounds is in host memory.
ROOMY = MemoryMode("roomy", device_bytes=18, host_bytes=4)
LEAN = MemoryMode("lean", device_bytes=14, host_bytes=4, is_lean=True)
NARROW = MemoryMode("narrow", device_bytes=14, host_bytes=4, is_narrow=True)
COMPACT = replace(NARROW, name="compact", device_bytes=10, is_lean=True)
SPLIT = replace(COMPACT, name="split", device_bytes=6, is_split=True)
OFFLOADED = replace(SPLIT, name="offloaded", device_bytes=4, host_bytes=6, is_offloaded=True)
# The device holds a few layers. The host has the gradients too, and maps files for what it has no room for.
STREAMED = replace(OFFLOADED, name="streamed", device_bytes=0.5, host_bytes=8, is_streamed=True)
MEMORY_MODES = (ROOMY, LEAN, NARROW, COMPACT, SPLIT, OFFLOADED, STREAMED)


def modes_on(*, is_gpu: bool) -> tuple[MemoryMode, ...]:
    """Those that a peer can change among as it trains, the roomiest first. 16 bits make a CPU slower."""
    return (ROOMY, NARROW, COMPACT, SPLIT, OFFLOADED) if is_gpu else (ROOMY, LEAN, OFFLOADED)


def mode_for(parameters: int, spare_memory: int, *, is_gpu: bool, can_stream: bool = False) -> MemoryMode:
    for mode in modes_on(is_gpu=is_gpu):
        if HEADROOM * mode.bytes_on(is_gpu=is_gpu) * parameters <= spare_memory:
            return mode
    return STREAMED if can_stream else OFFLOADED
