"""What a model may ask of a checkpoint."""

from typing import Protocol

from lowbit.core.weight import TensorRef, WeightRef, WeightRole


class ModelSource(Protocol):
    """Opens weights by their names on disk, from headers alone.

    One that is missing or misshapen is a `LowbitError` when it is opened, and one that is not finite when it is loaded.
    """

    def has_tensor(self, name: str) -> bool:
        """Whether there is a tensor of this name, or a module: any tensor under `name + "."`."""

    def open_tensor(self, name: str, shape: tuple[int, ...]) -> TensorRef: ...

    def open_weight(self, module: str, shape: tuple[int, ...], role: WeightRole, *, bias: bool = False) -> WeightRef:
        """Open the layer of `shape` (outputs, inputs) in its stored scheme. `bias` says whether the model has one.

        A float convolution whose stride is its size has several input axes, which are flattened.
        """

    def open_stacked(self, module: str, count: int, shape: tuple[int, int], role: WeightRole) -> list[WeightRef]:
        """Open `count` layers that are stored along a first axis, as the tensor `module` or as the tensors under it."""

    def skip_tensors(self, name: str) -> None:
        """Mark a tensor or a module that the model does not use as expected, if it is there."""
