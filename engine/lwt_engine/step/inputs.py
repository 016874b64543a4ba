"""A step's inputs, which reach the device in one copy."""

from typing import Any

import torch
from torch import Tensor


class StepInputs:
    def __init__(
        self, slots: int, max_num_tokens: int, max_draws: int, device: torch.device
    ) -> None:
        # In multiples of 16 bytes: Triton compiles a kernel again for each other alignment.
        lengths = max_num_tokens, slots + 1, slots, slots, slots, max_draws, max_num_tokens
        sizes = [n + n % 2 for n in lengths]

        def fields(buffer: Tensor) -> list[Tensor]:
            *indices, draws, positions = buffer.split_with_sizes(sizes)
            return [*indices, draws.view(torch.float32), positions]

        self._host = torch.zeros(sum(sizes), dtype=torch.int64, pin_memory=device.type == "cuda")
        self._device = self._host.to(device)
        # NumPy fills a slice from a list several times faster than torch does.
        self._arrays = [field.numpy() for field in fields(self._host)]
        self.tokens, starts, owners, *rest = fields(self._device)
        self.slots_after_end, self.last_rows, self.draws, self.positions = rest
        self.starts, self.slots = starts[: slots + 1], owners[:slots]

    def upload(
        self,
        tokens: list[int],
        positions: list[int],
        starts: list[int],
        slots: list[int],
        draws: list[float],
        slots_after_end: list[int],
    ) -> None:
        """Does not wait, so read a result of the step before uploading the next."""
        last_rows = [end - 1 for end in starts[1:]]
        self._arrays[1][len(starts) :] = starts[-1]
        inputs: tuple[list[Any], ...] = (
            tokens,
            starts,
            slots,
            slots_after_end,
            last_rows,
            draws,
            positions,
        )
        for array, values in zip(self._arrays, inputs, strict=True):
            array[: len(values)] = values
        if self._device is not self._host:
            self._device.copy_(self._host, non_blocking=True)
