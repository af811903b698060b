"""How fast one card and link would train a model: whole, streamed, or as a stage. These are estimates."""

import msgspec

from ...train.compute.memory_modes import HEADROOM, OFFLOADED, STREAMED, mode_for
from .budget import PROCESS_BYTES

RECOMPUTED_SHARE = 0.75  # of the speed, when each forward pass is done twice
WIDTH_PER_LAYER = 128
STREAMED_BYTES = 14  # for each parameter and micro-batch: weights and momentum twice, and the gradient
HOST_BYTES_PER_SECOND, DISK_BYTES_PER_SECOND = 8e9, 1.5e9
MOST_STREAMED_TOKENS = 16_384  # in a micro-batch
ACTIVATION_WIRE_BYTES = 1.13  # with its share of the scales and of TCP


class Computer(msgspec.Struct, frozen=True):
    card_memory: int
    host_memory: int
    upload: float  # bytes a second
    tokens_per_second: float  # of the whole model, if it did fit


class WayToTrain(msgspec.Struct, frozen=True):
    way: str  # whole, streamed or stage
    mode: str
    tokens_per_second: float  # as credited; 0 if it does not fit
    limit: str  # compute, copies, disk, upload or memory
    upload_needed: float = 0.0  # for a stage to be limited by compute


def usual_width(parameters: int) -> float:
    """Of a transformer, whose layers have 12 × width² parameters."""
    return float((parameters * WIDTH_PER_LAYER / 12) ** (1 / 3))


def _held(parameters: int, frozen: int, computer: Computer) -> str | None:
    """The memory mode, if all of it fits."""
    mode = mode_for(parameters, computer.card_memory - 4 * frozen, is_gpu=True, can_stream=True)
    fits_host = not mode.is_split or OFFLOADED.host_bytes * parameters + PROCESS_BYTES <= computer.host_memory
    return mode.name if fits_host and not mode.is_streamed else None


def _streamed(parameters: int, frozen: int, computer: Computer) -> WayToTrain:
    size, width = parameters + frozen, usual_width(parameters + frozen)
    per_token = 2 * width * width / WIDTH_PER_LAYER + 40 * width  # each layer's input, and one's insides
    tokens = min(
        MOST_STREAMED_TOKENS, (computer.card_memory - HEADROOM * STREAMED.device_bytes * size) / per_token
    )
    if tokens < 1:
        return WayToTrain("streamed", STREAMED.name, 0, "memory")
    mapped = STREAMED.host_bytes * parameters + 2 * frozen + 2 * PROCESS_BYTES - computer.host_memory
    seconds, limit = max(
        (tokens / (RECOMPUTED_SHARE * computer.tokens_per_second), "compute"),
        ((STREAMED_BYTES * parameters + 4 * frozen) / HOST_BYTES_PER_SECOND, "copies"),
        (2 * mapped / DISK_BYTES_PER_SECOND, "disk"),
    )
    return WayToTrain("streamed", STREAMED.name, tokens / seconds, limit)


def _stage(parameters: int, stages: int, computer: Computer) -> WayToTrain:
    """A middle stage sends each token's activations on, and their gradient back."""
    per_token = stages * min(2, stages - 1) * ACTIVATION_WIRE_BYTES * usual_width(parameters)
    computed, mode = RECOMPUTED_SHARE * computer.tokens_per_second, _held(parameters // stages, 0, computer)
    speed, limit = (
        min((computed, "compute"), (computer.upload / per_token, "upload")) if mode else (0, "memory")
    )
    return WayToTrain("stage", mode or "", speed, limit, computed * per_token)


def ways_to_train(parameters: int, frozen: int, stages: int, computer: Computer) -> list[WayToTrain]:
    """The fastest first. `parameters` are those that are trained."""
    mode = _held(parameters, frozen, computer)
    ways = [
        WayToTrain(
            "whole", mode or "", computer.tokens_per_second * bool(mode), "compute" if mode else "memory"
        ),
        _streamed(parameters, frozen, computer),
        *([_stage(parameters, stages, computer)] if stages else []),
    ]
    return sorted(ways, key=lambda way: -way.tokens_per_second)
