"""Detecting that an accelerator ran out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from lowbit.core.errors import LowbitError


def is_out_of_memory(error: RuntimeError) -> bool:
    """Test the message: the driver, Triton and `torch_npu` may raise a plain error, not `torch.OutOfMemoryError`."""
    return "out of memory" in str(error)


@contextmanager
def refuse_out_of_memory(message: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise LowbitError(message) from error
        raise
