"""Where a peer keeps what, chosen from the memory at hand. The agreed weights are fp32 in every case."""

from dataclasses import dataclass

HEADROOM = 1.3  # for activations


@dataclass(frozen=True)
class Arrangement:
    name: str
    device_bytes: int  # per trained parameter, like the next
    host_bytes: int
    is_lean: bool = False  # a bf16 momentum, no recent gradients, and activation checkpointing
    is_offloaded: bool = False  # the weights and the momentum stay in host memory

    def bytes_on(self, *, is_gpu: bool) -> int:
        return self.device_bytes + (0 if is_gpu else self.host_bytes)


# Weights 4, gradients 4, the look-ahead 4, and the momentum; a copy for undoing a round is in host memory.
ROOMY = Arrangement("roomy", device_bytes=18, host_bytes=4)
LEAN = Arrangement("lean", device_bytes=14, host_bytes=4, is_lean=True)
# The device holds a 16-bit look-ahead and its gradients.
OFFLOADED = Arrangement("offloaded", device_bytes=4, host_bytes=6, is_lean=True, is_offloaded=True)
ARRANGEMENTS = (ROOMY, LEAN, OFFLOADED)


def arrangement_for(parameters: int, spare_memory: int, *, is_gpu: bool) -> Arrangement:
    fitting = (
        one for one in ARRANGEMENTS if HEADROOM * one.bytes_on(is_gpu=is_gpu) * parameters <= spare_memory
    )
    return next(fitting, OFFLOADED)
