"""The checksum of `verify`. It catches damaged or misplaced bytes, but not forgery.

Each 32-bit word is multiplied by a 64-bit weight for its position in its chunk, and the chunks' sums are
folded into one. Sums that wrap are exact in any order, so all devices agree.
"""

from dataclasses import dataclass

import numpy as np
import torch

from nixl_connector.transport.worker import copying

_CHUNK_WORDS = 1 << 17
_ODD_MULTIPLIER = 0x1E3779B97F4A7C15


@dataclass(frozen=True, slots=True)
class Checksum:
    """Its value may be read once the device has done the work that was queued for it."""

    nbytes: int
    sums: torch.Tensor  # In host memory, so that reading them does not wait for later work.

    def __int__(self) -> int:
        total = self.nbytes
        for chunk_sum in self.sums.tolist():
            total = (total * _ODD_MULTIPLIER + chunk_sum + 2**63) % 2**64 - 2**63
        return total


class Checksums:
    def __init__(self, device: torch.device) -> None:
        # They are mixed here, as peers' random generators might differ.
        weights = np.arange(1, _CHUNK_WORDS + 1, dtype=np.int64)
        for _ in range(3):
            weights *= _ODD_MULTIPLIER
            weights ^= weights >> 32 & 0xFFFFFFFF
        self._weights = copying.upload(weights | 1, device)
        self._is_gpu = device.type != "cpu"

    def of(self, data: torch.Tensor) -> Checksum:
        with copying.OneThread():
            return self._of(data)

    def _of(self, data: torch.Tensor) -> Checksum:
        nbytes = len(data)
        if nbytes % 4 or data.storage_offset() % 4:
            data = torch.cat((data, data.new_zeros(-nbytes % 4)))
        words = data.view(torch.int32) if nbytes else data
        whole, rest = divmod(len(words), _CHUNK_WORDS)
        sums = torch.zeros(whole + bool(rest), dtype=torch.int64, pin_memory=self._is_gpu)
        # A GPU takes all whole chunks in one pass. A CPU takes them singly, so that they stay in its cache.
        at_once = max(whole, 1) if self._is_gpu else 1
        passes = [(first, at_once, _CHUNK_WORDS) for first in range(0, whole, at_once)]
        for first, count, length in passes + ([(whole, 1, rest)] if rest else []):
            chunks = words[first * _CHUNK_WORDS :][: count * length].view(count, length)
            found = torch.mul(chunks, self._weights[:length]).sum(1)
            sums[first : first + count].copy_(found, non_blocking=True)
        return Checksum(nbytes, sums)
