"""Steps as CUDA graphs: for each of a few token counts, one for decoding alone and one for any mix with prompts."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch

from lowbit.backends.cuda.step import KernelStep, StepInputs, StepShape
from lowbit.backends.torch.memory_plan import make_largest_batch
from lowbit.backends.torch.program import Program
from lowbit.core.batch import Batch, BatchLimits
from lowbit.graph.model_graph import LOGITS

Action = Callable[[], object]
Recorder = Callable[[Sequence[Action]], list[Action]]
"""From functions that launch kernels to functions that replay those launches."""

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 448, 512, 640, 768, 896)
MAX_GRAPH_TOKENS = 1024
"""A larger step takes the device longer than its launches take the host."""


def record_graphs(actions: Sequence[Action]) -> list[Action]:
    """Nothing runs, so a rank that is short of memory fails alone. The graphs share their working memory."""
    pool, replays = torch.cuda.graph_pool_handle(), list[Action]()
    for action in actions:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            action()
        replays.append(graph.replay)
    return replays


def list_sizes(limits: BatchLimits) -> list[int]:
    largest = min(limits.num_tokens, MAX_GRAPH_TOKENS)
    return [*(size for size in _SIZES if size < largest), largest]


def list_shapes(limits: BatchLimits, sizes: Sequence[int]) -> list[StepShape]:
    """Return the shapes of the graphs for `sizes`, in ascending order."""
    shapes = []
    for smaller, size in zip([0, *sizes], sizes, strict=False):
        if smaller < limits.num_sequences:
            count = min(size, limits.num_sequences)
            shapes.append(StepShape(count, count, count, has_prompts=False))
        if size > 1:
            shapes.append(
                StepShape(size, min(size, limits.num_sequences), min(size, limits.num_logit_rows), has_prompts=True)
            )
    return shapes


class StepGraphs:
    def __init__(self, program: Program, inputs: StepInputs, limits: BatchLimits, record: Recorder) -> None:
        self._program, self._inputs, self._limits, self._record = program, inputs, limits, record
        self.sizes: Sequence[int] = list_sizes(limits)
        self._graphs: dict[bool, list[tuple[KernelStep, Action]]] = {False: [], True: []}  # by `has_prompts`
        self._logits: torch.Tensor | None = None

    def count_graphs(self) -> int:
        return sum(map(len, self._graphs.values()))

    @torch.inference_mode()
    def capture(self, sizes: Sequence[int]) -> None:
        """Replace all graphs. Their kernels must have run before, since a capture cannot load one."""
        self._graphs, self._logits = {False: [], True: []}, None
        if not sizes:
            return
        shapes = list_shapes(self._limits, sizes)[::-1]  # the rest fit in the memory of the first
        batch = make_largest_batch(self._limits, self._program.graph)
        buffer = self._inputs.allocate_buffer(shapes[0], batch.block_tables.size).zero_()
        steps = [KernelStep(self._inputs, shape, buffer, batch) for shape in shapes]
        replays = self._record([partial(self._run, step) for step in steps])
        for step, replay in zip(steps[::-1], replays[::-1], strict=True):
            self._graphs[step.shape.has_prompts].append((step, replay))

    @torch.inference_mode()
    def replay(self, batch: Batch) -> torch.Tensor | None:
        """Return the logits, which last until the next step, or None if no graph fits."""
        shape = StepShape.from_batch(batch)
        graphs = self._graphs[shape.has_prompts]
        index = bisect_left(graphs, shape.num_tokens, key=lambda graph: graph[0].shape.num_tokens)
        if index == len(graphs) or batch.inputs or shape.num_logit_rows > graphs[index][0].shape.num_logit_rows:
            return None
        step, replay = graphs[index]
        step.fill(batch)
        replay()
        assert self._logits is not None
        return self._logits[: shape.num_logit_rows]

    def _run(self, step: KernelStep) -> None:
        """All graphs leave their logits where the first does."""
        logits = self._program.run_step(step)[LOGITS]
        step.release_results()
        if self._logits is None:
            self._logits = logits
        elif logits.data_ptr() != self._logits.data_ptr():
            self._logits[: len(logits)] = logits
