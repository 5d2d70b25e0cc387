"""Propagating the calibration samples through a model, one block at a time."""

from collections.abc import Generator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowbit.analysis.dataset import Sample
from lowbit.backends.torch.backend import TorchBackend
from lowbit.backends.torch.step import DecoderStep, EncoderStep
from lowbit.core.arrays import Array, ceil_div
from lowbit.core.batch import IMAGE_EMBEDDINGS, Batch, EncoderBatch, InputRows, Segments
from lowbit.core.errors import LowbitError
from lowbit.core.weight import Weight
from lowbit.graph.backend import EncoderRunner, Precision
from lowbit.graph.ops import BEFORE_LAYERS
from lowbit.quantizer.algorithms.solver import Solver
from lowbit.quantizer.blocks import Block, slice_layer
from lowbit.quantizer.calibration.activations import Activations, map_streams
from lowbit.quantizer.calibration.interpreter import Interpreter, require_calibration_support
from lowbit.quantizer.calibration.sequences import SampleBatch
from lowbit.quantizer.plan import Plan

_NUM_MEASURED_SAMPLES = 4
_MAX_VISION_PATCHES = 1 << 15


class QuantizedBlock(NamedTuple):
    weights: list[Weight]
    tensors: dict[str, Array]
    error: float
    notes: list[str]


def choose_device(name: str) -> torch.device:
    """Return the device for `name`: auto, cpu, cuda or cuda:N."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise LowbitError(f"--device is {name}, but PyTorch sees {torch.cuda.device_count()} GPUs. Use --device cpu.")
    return device


def choose_compute_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if the hardware multiplies it natively, which is several times faster."""
    is_native = torch.cuda.is_bf16_supported(False) if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if is_native else torch.float32


class CalibrationRunner:
    """Quantizes the blocks of `plan`, which must be passed in order. Only the streams pass from one to the next."""

    def __init__(self, plan: Plan, samples: Sequence[Sample]) -> None:
        for block in plan.blocks:
            require_calibration_support(block)
        self._plan = plan
        self._samples = samples
        self._vision = plan.architecture.vision
        self._device = choose_device(plan.options.device)
        self._backend = TorchBackend(Precision(reference=True), plan.num_threads, str(self._device))
        self._activations: dict[str, Activations] = {}
        self._is_in_encoder = False

    def export_streams(self) -> list[Array]:
        """Return the original and the quantized stream of each output of the last block."""
        return [stream.cpu().numpy() for activations in self._activations.values() for stream in activations]

    def restore_streams(self, last_block: Block, streams: Sequence[Array]) -> None:
        """Continue after `last_block`, given the result of `export_streams` at that point."""
        tensors = [torch.from_numpy(stream).to(self._device) for stream in streams]
        pairs = zip(last_block.graph.outputs, tensors[0::2], tensors[1::2], strict=True)
        self._activations = {name: Activations(original, quantized) for name, original, quantized in pairs}
        self._is_in_encoder = last_block.is_vision

    @torch.inference_mode()
    def quantize_block(self, block: Block) -> QuantizedBlock:
        if not self._activations or self._is_in_encoder != block.is_vision:
            self._activations = self._concatenate_samples(
                self._embed_patches() if block.is_vision else self._embed_tokens()
            )
            self._is_in_encoder = block.is_vision
        solver = Solver(self._plan.recipe, self._plan.selected_layers, choose_compute_dtype(self._device))
        batch = self._make_encoder_batch() if block.is_vision else self._make_decoder_batch()
        interpreter = Interpreter(block, solver, self._backend.create_compiler(None), batch)
        outputs = interpreter.run_block(self._activations)
        self._activations = {name: map_streams(Tensor.float, output) for name, output in outputs.items()}
        error = float(np.mean([output.compute_error() for output in outputs.values()]))
        if not np.isfinite(error):
            raise LowbitError(
                f"The activations of {block.key} overflow on the calibration data. "
                "Check that the model runs, or use --method rtn."
            )
        weights = [solver.results[layer.name] for layer in block.layers]
        return QuantizedBlock(weights, interpreter.tensors, error, solver.notes)

    def _concatenate_samples(self, samples: Sequence[Mapping[str, Tensor]]) -> dict[str, Activations]:
        activations = {}
        for name in samples[0]:
            rows = torch.cat([sample[name] for sample in samples])
            num_measured_rows = sum(len(sample[name]) for sample in samples[:_NUM_MEASURED_SAMPLES])
            original = rows if self._plan.recipe.corrects_error else rows[:num_measured_rows]
            activations[name] = Activations(original, rows)
        return activations

    def _make_decoder_batch(self) -> SampleBatch:
        starts = [0, *accumulate(len(sample.tokens) for sample in self._samples)]
        return SampleBatch(starts, np.hstack([self._compute_positions(sample) for sample in self._samples]))

    def _compute_positions(self, sample: Sample) -> Array:
        positions = None
        if self._vision and sample.mm_items:
            first_indices = [0, *accumulate(map(self._vision.count_tokens, sample.mm_items))][:-1]
            offsets = self._find_image_rows(sample)[first_indices].tolist()
            placeholders = list(zip(offsets, sample.mm_items, strict=True))
            positions = self._vision.compute_positions(len(sample.tokens), placeholders)
        return np.tile(np.arange(len(sample.tokens)), (3, 1)) if positions is None else positions

    def _find_image_rows(self, sample: Sample) -> Array:
        assert self._vision is not None
        return np.flatnonzero(sample.tokens == self._vision.image_token_id).astype(np.int32)

    def _embed_tokens(self) -> list[dict[str, Tensor]]:
        graphs = self._plan.graphs
        program, _ = self._backend.compile_graph(slice_layer(graphs.decoder, BEFORE_LAYERS), None)
        has_images = any(sample.mm_items for sample in self._samples)
        encoder = self._backend.load_encoder(graphs.encoder) if graphs.encoder and has_images else None
        batches = (self._make_embedding_batch(sample, encoder) for sample in self._samples)
        return [program.run_step(DecoderStep(batch, self._device)) for batch in batches]

    def _make_embedding_batch(self, sample: Sample, encoder: EncoderRunner | None) -> Batch:
        inputs = {}
        if self._vision and encoder and sample.mm_items:
            embeddings = [_run_to_completion(self._vision.encode(encoder, item)) for item in sample.mm_items]
            inputs[IMAGE_EMBEDDINGS] = InputRows(self._find_image_rows(sample), np.concatenate(embeddings))
        length = len(sample.tokens)
        return Batch(
            input_ids=sample.tokens,
            positions=np.arange(length, dtype=np.int32),
            query_start_loc=np.array([0, length], np.int32),
            sequence_slots=np.zeros(1, np.int32),
            block_tables=np.zeros((0, 1, 0), np.int32),
            logits_indices=np.zeros(0, np.int32),
            inputs=inputs,
        )

    def _list_image_batches(self) -> list[EncoderBatch]:
        """Return about `_MAX_VISION_PATCHES` patches' worth of images, taken evenly from all."""
        assert self._vision is not None
        items = [item for sample in self._samples for item in sample.mm_items]
        stride = ceil_div(sum(len(item.patches) for item in items), _MAX_VISION_PATCHES)
        return [self._vision.make_batch(item)[0] for item in items[::stride]]

    def _make_encoder_batch(self) -> SampleBatch:
        batches = self._list_image_batches()
        segments = {name: [batch.segments[name] for batch in batches] for name in batches[0].segments}
        return SampleBatch(segments={name: _concatenate_segments(items) for name, items in segments.items()})

    def _embed_patches(self) -> list[dict[str, Tensor]]:
        assert self._plan.graphs.encoder is not None
        program, _ = self._backend.compile_graph(slice_layer(self._plan.graphs.encoder, BEFORE_LAYERS), None)
        return [program.run_step(EncoderStep(batch, self._device)) for batch in self._list_image_batches()]


def _concatenate_segments(items: Sequence[Segments]) -> Segments:
    lengths = np.concatenate([np.diff(segments.starts) for segments in items])
    rotations = [segments.rotation for segments in items if segments.rotation is not None]
    return Segments(np.cumsum([0, *lengths]), np.concatenate(rotations) if rotations else None)


def _run_to_completion(generator: Generator[None, None, Array]) -> Array:
    while True:
        try:
            next(generator)
        except StopIteration as stop:
            result: Array = stop.value
            return result
