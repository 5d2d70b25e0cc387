"""The statistics of a layer's inputs that the algorithms need, accumulated over tokens."""

import torch
from torch import Tensor

_PANEL_SIZE = 512


class InputStatistics:
    """Of inputs `X̂` with a row for each token. Products are taken in the rows' type, and summed in float32."""

    def __init__(self, num_inputs: int, device: torch.device) -> None:
        self.num_tokens = 0
        self.minimum = torch.zeros(num_inputs, device=device)
        self.maximum = torch.zeros(num_inputs, device=device)
        """Each input's range includes zero."""
        self._squares = torch.zeros(num_inputs, device=device)
        self._lower_hessian: Tensor | None = None

    def add_range(self, x: Tensor) -> None:
        self.minimum = self.minimum.minimum(x.amin(dim=0))
        self.maximum = self.maximum.maximum(x.amax(dim=0))
        self._squares += x.float().square().sum(dim=0)

    def compute_magnitudes(self, is_static: bool) -> Tensor:
        """Return the magnitude of each input to smooth by. A per-token scale need not cover other tokens' maxima."""
        abs_max = torch.maximum(self.maximum, -self.minimum)
        if is_static:
            return abs_max
        magnitudes = (abs_max * self._squares.sqrt()).sqrt()
        # An input that is small here may be large on other text, so small ones are not raised to the level of the rest.
        return magnitudes + 3 * magnitudes.median()

    def add_products(self, x: Tensor) -> None:
        num_inputs = x.shape[1]
        if self._lower_hessian is None:
            self._lower_hessian = torch.zeros(num_inputs, num_inputs, device=x.device)
        self.num_tokens += len(x)
        for start in range(0, num_inputs, _PANEL_SIZE):  # the panels above the diagonal mirror those below
            stop = start + _PANEL_SIZE
            self._lower_hessian[start:stop, :stop] += x[:, start:stop].T @ x[:, :stop]

    def take_hessian(self) -> Tensor:
        """Return `X̂ᵀX̂`, and drop the reference to it."""
        hessian = self._lower_hessian
        assert hessian is not None
        self._lower_hessian = None
        for start in range(_PANEL_SIZE, len(hessian), _PANEL_SIZE):
            hessian[:start, start : start + _PANEL_SIZE] = hessian[start : start + _PANEL_SIZE, :start].T
        return hessian
