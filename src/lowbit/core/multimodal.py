"""A preprocessed image or video: the input of a vision encoder."""

from dataclasses import dataclass

import numpy as np

from lowbit.core.arrays import Array
from lowbit.core.machine import reserve_memory

_PATCHES_PER_LOOKUP = 128  # take() widens its indices to 64 bits, and this many stay in the CPU's cache


@dataclass(frozen=True, eq=False)
class MultimodalItem:
    values: Array
    """`patches`; or, with `levels`, uint8 [t * h * w, 3, 1 or depth, y * x], which is 4 to 8 times smaller."""
    grid: tuple[int, int, int]
    """(t, h, w), in patches."""
    key: bytes
    """SHA-256 of everything that the encoder's output and the positions depend on."""
    seconds_per_step: float | None = None
    """The time between a video's steps of t. None for an image."""
    levels: Array | None = None
    """float32 [3, 256]: the normalized value of each uint8 value in each channel."""
    depth: int = 1
    """Frames in a patch. With `levels`, a single frame is repeated this often."""

    @property
    def patches(self) -> Array:
        """float32 [t * h * w, values], each row laid out (channel, time, y, x). Computed on each access.

        Frames or tiles come one after another. Within one, the square units that the tower merges are in row-major
        order, and so are the patches of a unit.
        """
        if self.levels is None:
            return self.values
        patch_count, channel_count, _, pixel_count = self.values.shape
        # malloc would keep the freed rows in the thread's heap.
        memory = reserve_memory(4 * patch_count * channel_count * self.depth * pixel_count, huge_pages=False)
        rows = memory.view(np.float32).reshape(patch_count, channel_count, self.depth, pixel_count)
        for start in range(0, patch_count, _PATCHES_PER_LOOKUP):
            for channel in range(channel_count):
                index = np.s_[start : start + _PATCHES_PER_LOOKUP, channel]
                rows[index] = self.levels[channel].take(self.values[index], mode="clip")
        return rows.reshape(patch_count, -1)
