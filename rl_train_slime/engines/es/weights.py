"""A model's weights, with noise and updates that every worker can make again from seeds."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

# Tensors are worked on in pieces, so that the noise needs little memory. The noise depends on this number.
PIECE = 1 << 22


class Weights:
    """Noise never touches the fp32 master copy, so taking it away is exact, and no update is lost to rounding."""

    def __init__(self, model: Any, device: str, dtype: Any) -> None:
        """Takes a model in fp32, and leaves it on `device` with its parameters in `dtype`."""
        # Tied weights are listed once, so they get one noise and stay tied.
        self._answering = dict(model.named_parameters())
        self._master = {}
        for name, parameter in self._answering.items():
            # A loaded tensor may lie in a mapped file, at an alignment that would change how products round.
            self._master[name] = parameter.detach().to(device, copy=True, memory_format=torch.contiguous_format)
            parameter.requires_grad_(False).data = self._master[name].to(dtype, copy=True)
        model.to(device)  # Its buffers, such as the rotary frequencies, keep their precision.
        self._device = device

    def perturb(self, seed: int, sigma: float) -> None:
        stream = self._stream(seed)
        for master, answering in self._pieces():
            answering.copy_(_noise(stream, master).mul_(sigma).add_(master))

    def restore(self) -> None:
        for master, answering in self._pieces():
            answering.copy_(master)

    def update(self, seeds: Sequence[int], scores: Sequence[float], alpha: float) -> None:
        """Adds to the master copy alpha times the mean of each seed's noise times its score."""
        scored = [(self._stream(seed), score) for seed, score in zip(seeds, scores, strict=True) if score]
        for master, _ in self._pieces() if scored else ():
            total = torch.zeros_like(master)
            for stream, score in scored:
                total.add_(_noise(stream, master).mul_(score))
            master.add_(total.mul_(alpha / len(seeds)))

    def checksum(self) -> str:
        """Sums of the master's bits as integers, which are exact on any device and need no copy to the host."""
        sums = [int(master.view(torch.int32).sum(dtype=torch.int64)) for master, _ in self._pieces()]
        return hashlib.sha256(repr(sums).encode()).hexdigest()[:16]

    @contextlib.contextmanager
    def as_master(self) -> Iterator[None]:
        """Meanwhile the model has the master copy, to be saved."""
        usual = {name: parameter.data for name, parameter in self._answering.items()}
        try:
            self._point_at(self._master)
            yield
        finally:
            self._point_at(usual)

    def _point_at(self, tensors: dict[str, Any]) -> None:
        for name, parameter in self._answering.items():
            parameter.data = tensors[name]

    def _pieces(self) -> Iterator[tuple[Any, Any]]:
        for name, master in self._master.items():
            yield from zip(master.view(-1).split(PIECE), self._answering[name].data.view(-1).split(PIECE), strict=True)

    def _stream(self, seed: int) -> Any:
        """It runs on through all the tensors. Seeded again for each, it would give those of one shape one noise."""
        return torch.Generator(self._device).manual_seed(seed)


def _noise(stream: Any, like: Any) -> Any:
    return torch.empty_like(like).normal_(generator=stream)
