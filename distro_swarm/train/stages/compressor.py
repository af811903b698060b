"""A momentum for each stage that a peer holds, so that a payload's parts can be applied apart."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from ...optim import Compressor
from ...protocol.manifest import Manifest
from ...protocol.payload_sizes import fitting_size
from ...protocol.stages import joined_payload, payload_part


class StagedCompressor:
    """It stands in for a `Compressor`."""

    def __init__(self, manifest: Manifest, compressors: Mapping[int, Compressor]) -> None:
        self._manifest, self._compressors = manifest, compressors
        self._done: dict[int, bytes] = {}  # the parts that a call made before it ran out of memory

    def compress(
        self, grads: Mapping[str, Tensor], size: int | None = None, basis: int | None = None
    ) -> bytes:
        whole = self._manifest.payload_bytes
        for stage, compressor in self._compressors.items():
            if stage not in self._done:
                own = compressor.layout.payload_bytes
                self._done[stage] = compressor.compress(
                    grads, fitting_size(own, 0, 0, max(1, own * (size or whole) // whole)), basis
                )
        done, self._done = self._done, {}
        return joined_payload([done.get(stage + 1, b"") for stage in range(len(self._manifest.stages))])

    def put_back(self, payload: bytes) -> None:
        for stage, compressor in self._compressors.items():
            compressor.put_back(payload_part(payload, stage))

    def looked_ahead(
        self, weights: Mapping[str, Tensor], rate: float, dtype: torch.dtype | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        for compressor in self._compressors.values():
            yield from compressor.looked_ahead(weights, rate, dtype=dtype)

    def guesser(
        self, weights: Mapping[str, Tensor], rate: float, dtype: torch.dtype
    ) -> Callable[[str], Tensor]:
        guessers: dict[str, Callable[[str], Tensor]] = {}
        for compressor in self._compressors.values():
            guess = compressor.guesser(weights, rate, dtype)
            guessers |= {region.name: guess for region in compressor.layout.regions}
        return lambda name: guessers[name](name)

    def rearrange(self, *, is_lean: bool, in_host_memory: bool) -> None:
        for compressor in self._compressors.values():
            compressor.rearrange(is_lean=is_lean, in_host_memory=in_host_memory)

    def reset(self) -> None:
        for compressor in self._compressors.values():
            compressor.reset()

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{stage}.{name}": tensor
            for stage, compressor in self._compressors.items()
            for name, tensor in compressor.state_dict().items()
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if state.keys() != self.state_dict().keys():
            raise ValueError("the optimizer state is of other stages")
        for stage, compressor in self._compressors.items():
            compressor.load_state_dict({name: state[f"{stage}.{name}"] for name in compressor.state_dict()})
