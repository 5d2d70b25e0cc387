"""What a device implements: it loads a graph, and runs steps of it."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from lowbit.core.arrays import Array
from lowbit.core.batch import Batch, BatchLimits, EncoderBatch, SamplingMetadata, StepOutput
from lowbit.graph.model_graph import ModelGraph

type PendingStep = Callable[[], StepOutput]
"""Waits for a submitted step, and returns its output."""

type EncoderRunner = Callable[[EncoderBatch], Generator[None, None, Array]]
"""Returns the encoder's only output as float32. It yields often, so that steps can run in between.

With a communicator, it yields at the same points on every rank, such as between layers.
"""


@dataclass(frozen=True)
class Precision:
    reference: bool
    """Float32 activations and cache, and nothing rounded. Otherwise the fast path, with a 16-bit cache."""
    weight_only: bool = False
    """The model's layers are quantized and their inputs are not, so the fast path may quantize a float head."""
    int8_cache: bool = False
    """Each key and value of a head is stored as int8, with one scale."""
    bfloat16: bool = False
    """The user passed `dtype="bfloat16"`, so a float checkpoint's inputs may be rounded to it."""


class Communicator(Protocol):
    """The collectives of the tensor ranks, on NumPy's or PyTorch's arrays, perhaps from another thread.

    On the host they must not raise. A step with no rows calls neither.
    """

    def all_reduce(self, x: Any, out: Any) -> None: ...
    def all_gather(self, spans: Sequence[range], x: Any, out: Any) -> None: ...


@dataclass(frozen=True)
class MemoryRequest:
    """What an accelerator needs to know to size its cache."""

    limits: BatchLimits
    """The largest step. Its `num_blocks` is 1."""
    utilization: float
    min_cache_bytes: int
    """CUDA graphs are dropped until the cache can have this size."""
    encode_largest: Callable[[], object]
    """Runs the vision encoder on the largest image, if there is one."""
    reduce_min: Callable[[int], int] = int
    """Returns the smallest of all ranks' values."""


class ModelRunner(Protocol):
    """A loaded graph. It is for one thread at a time."""

    supports_overlap: bool
    """Whether the submit methods return before the device is done, and batches may contain `PENDING_TOKEN`."""
    samples_on_device: bool
    """If not, it takes each row's argmax whatever the metadata says, and returns every row of logits."""
    block_bytes: int
    """The size of a cache block: that of the largest cache group."""
    state_bytes: int
    """The size of one sequence slot's recurrent state."""

    def measure_cache_budget(self, request: MemoryRequest) -> int | None:
        """Return the device's bytes that are left for cache blocks, or None if the cache is in host memory."""

    def allocate_cache(self, limits: BatchLimits) -> None:
        """Reserve `limits.num_blocks` blocks and `limits.num_sequences` state slots, before the first step."""

    def submit_forward(self, batch: Batch) -> None: ...

    def submit_sampling(self, metadata: SamplingMetadata) -> PendingStep:
        """Choose tokens from the `LOGITS` of the last `submit_forward`. Call it before the next one, or never."""

    def get_output(self, name: str) -> Array:
        """Return an output of the last `submit_forward` as float32. It is valid until the next one."""


class Backend(Protocol):
    def load_graph(self, graph: ModelGraph, communicator: Communicator | None = None) -> ModelRunner:
        """Fuse `graph` by the back end's rules, and pack its weights one at a time."""

    def load_encoder(self, graph: ModelGraph, communicator: Communicator | None = None) -> EncoderRunner: ...

    def describe(self) -> str:
        """Return one line for start-up, after loading: the device, kernels and precision in use."""

    def close(self) -> None:
        """Stop any threads, and release any CUDA graphs."""
