"""`lowbit.quantize`: writing a quantized directory from a float model, and scoring it."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

from lowbit.analysis.dataset import Sample
from lowbit.analysis.evaluate import Report, evaluate
from lowbit.api.sizing import require_memory
from lowbit.core.errors import LowbitError
from lowbit.core.validation import refuse_keywords
from lowbit.core.version import __version__
from lowbit.core.weight import Weight
from lowbit.formats.auxiliary_files import SOURCE_PATTERNS
from lowbit.formats.hub import resolve_model_directory
from lowbit.formats.snapshot import Snapshot
from lowbit.formats.source import Checkpoint
from lowbit.formats.writer import CheckpointWriter
from lowbit.quantizer.blocks import Block
from lowbit.quantizer.convert import load_tensors
from lowbit.quantizer.costs import Costs, estimate_costs, estimate_generation_bytes
from lowbit.quantizer.journal import SOURCE_DIGEST, Journal, Progress, compute_samples_digest
from lowbit.quantizer.model_card import read_license_fields, render_model_card
from lowbit.quantizer.options import Options, PathLike
from lowbit.quantizer.output import RECORD_NAME, describe_output, lock_output, require_available, resolve_output
from lowbit.quantizer.plan import Plan, make_plan

logger = logging.getLogger("lowbit")

SAVE_INTERVAL_SECONDS = 10.0
"""The activations are saved after a block once this time has passed. A resumed run repeats the later blocks."""
_COPIED_SHARD_BYTES = 1 << 29

type ProgressCallback = Callable[[str, int, int], None]
"""Takes the stage, the completed work and the total."""


@dataclass(frozen=True)
class Outcome:
    """The field names are JSON keys."""

    out: str
    scheme: str
    method: str
    format: str
    group_size: int | None
    quantized_layers: int
    estimate: Costs
    original_bytes: int
    file_bytes: int | None
    """None after a dry run."""
    seconds: float
    block_errors: list[float]
    """Of the hidden states after each block: on the held-out text or, with `no_eval`, on the calibration samples."""
    notes: list[str]
    evaluation: Report | None


def quantize(
    model: PathLike, out: PathLike, *, progress: ProgressCallback = lambda *_: None, **settings: Any
) -> Outcome:
    """Quantize `model` into `out`, or resume an interrupted run. `settings` are the fields of `Options`."""
    start_time = time.perf_counter()
    refuse_keywords("quantize", settings, [field.name for field in fields(Options)])
    options = Options(**{key: value for key, value in settings.items() if value is not None})
    if not all(isinstance(path, str | os.PathLike) and os.fspath(path) for path in (model, out)):
        raise LowbitError("model must be a directory or a Hugging Face id, and out must be a directory.")
    name = os.fspath(model)
    output_directory = resolve_output(out)
    require_available(output_directory, Path(name).expanduser(), resumable=True)
    source = resolve_model_directory(
        name, revision=options.revision, download_dir=options.download_dir, extra_patterns=SOURCE_PATTERNS
    )
    snapshot = Snapshot(source, SOURCE_PATTERNS)
    with snapshot.explain_errors():
        plan = make_plan(name, source, options)
        license_fields = read_license_fields(source)
        samples = _read_file_samples(plan)
        job = _describe_job(plan, samples)
        if not options.dry_run or (output_directory / RECORD_NAME).exists():  # the digest reads every byte
            job[SOURCE_DIGEST] = snapshot.compute_digest(plan.num_threads)
        completed = Progress()
        report = None
        if options.dry_run:
            costs = _check_resources(plan, Journal(output_directory, job), samples)
        else:
            with lock_output(output_directory, source, resumable=True):
                journal = Journal(output_directory, job)
                costs = _check_resources(plan, journal, samples)
                writer = CheckpointWriter(
                    output_directory,
                    options.format,
                    plan.checkpoint,
                    plan.checkpoint.roles,
                    snapshot,
                    quantized_layers=plan.selected_layers,
                    unpacked_experts=options.unpacked_experts,
                )
                completed = _write_shards(plan, samples, writer, journal, progress)
                title = source.resolve().name if source == Path(name).expanduser() else name
                writer.write_metadata(render_model_card(title, job, plan.notes + completed.notes, license_fields))
            if not options.no_eval:
                report = _evaluate_output(output_directory, plan, progress)
                snapshot.require_unchanged()
    return Outcome(
        out=describe_output(out),
        scheme=options.scheme,
        method=options.method,
        format=options.format,
        group_size=plan.recipe.grid.scheme.group_size,
        quantized_layers=len(plan.selected_layers),
        estimate=costs,
        original_bytes=plan.checkpoint.nbytes,
        file_bytes=None if options.dry_run else Checkpoint(output_directory).nbytes,
        seconds=time.perf_counter() - start_time,
        block_errors=report.block_errors if report else completed.block_errors,
        notes=plan.notes + completed.notes,
        evaluation=report,
    )


def _write_shards(
    plan: Plan, samples: list[Sample], writer: CheckpointWriter, journal: Journal, progress: ProgressCallback
) -> Progress:
    for note in plan.notes:  # before the work, while an interruption costs nothing
        logger.warning("%s", note)
    float_shards = _group_copied_tensors(plan)
    if journal.must_restart:
        logger.warning("The interrupted run recorded no digest of the model's files, so quantizing starts again.")
        for key in (*float_shards, *(block.key for block in plan.blocks)):
            writer.remove_shard(key)
    journal.begin_run()
    for key, names in float_shards.items():
        if not writer.has_shard(key):
            writer.write_shard(key, [], load_tensors(plan.checkpoint, names))
    completed = Progress()
    if plan.options.needs_calibration:
        completed = _calibrate_blocks(plan, samples, writer, journal, progress)
    else:
        _round_blocks(plan, writer, progress)
    journal.finish_run(completed)
    return completed


def _evaluate_output(directory: Path, plan: Plan, progress: ProgressCallback) -> Report:
    original = plan.checkpoint.directory
    try:
        return evaluate(directory, original, threads=plan.options.threads, progress=partial(progress, "Scoring"))
    except LowbitError as error:
        raise LowbitError(f"{directory} is written, but lowbit eval could not score it. {error}") from error


def _read_file_samples(plan: Plan) -> list[Sample]:
    if not plan.options.needs_calibration or plan.options.calibration is None:
        return []
    from lowbit.quantizer.calibration.samples import read_samples

    return read_samples(plan, Path(plan.options.calibration))


def _describe_job(plan: Plan, samples: Sequence[Sample]) -> dict[str, Any]:
    """Return the `job` of quantization.json. Resuming compares its keys and texts with those that are stored."""
    options = plan.options
    job = {key: getattr(options, key) for key in ("scheme", "method", "format", "quantize_vision")}
    job |= {"group_size": plan.recipe.grid.scheme.group_size, "ignore": list(options.ignore)}
    if options.unpacked_experts:
        job["unpacked_experts"] = True
    if options.needs_calibration:
        origin = f"a file, with the digest {compute_samples_digest(samples)}" if samples else "written by the model"
        job["calibration"] = origin
        job["samples"] = len(samples) or plan.num_samples
        job["sequence_length"] = plan.sequence_length
    return job | {"model": plan.checkpoint.compute_digest(), "lowbit_version": __version__}


def _check_resources(plan: Plan, journal: Journal, samples: Sequence[Sample]) -> Costs:
    options = plan.options
    num_tokens = sum(len(sample.tokens) for sample in samples) or plan.num_samples * plan.sequence_length
    costs = estimate_costs(plan, num_tokens)
    method = options.method
    if options.needs_calibration:
        from lowbit.quantizer.calibration.runner import choose_device

        device = choose_device(options.device)
        origin = f"of {options.calibration}" if samples else "that the model writes"
        method += f", on {num_tokens} tokens {origin} ({device})"
        if not samples:
            subject = "Writing calibration text with the model"
            require_memory(subject, estimate_generation_bytes(plan), "Pass --calibration FILE.")
        if device.type == "cpu":
            require_memory("Calibration", costs.memory_bytes, "Lower --samples, or use --method rtn.")
    journal.require_disk_space(costs.disk_bytes)
    scheme = plan.recipe.grid.scheme
    logger.info("Plan: %d layers to %s, as %s, by %s", len(plan.selected_layers), scheme, options.format, method)
    logger.info(
        "It needs about %.2f GB of memory and %.2f GB of disk, and roughly %s of time on %d CPU threads",
        costs.memory_bytes / 1e9,
        costs.disk_bytes / 1e9,
        f"{costs.seconds} s" if costs.seconds < 120 else f"{costs.seconds // 60} min",
        plan.num_threads,
    )
    return costs


def _group_copied_tensors(plan: Plan) -> dict[str, list[str]]:
    """Return the names of the tensors that are copied, by shard key."""
    shards: dict[str, list[str]] = {}
    num_bytes = 0
    for name in plan.copied_tensors:
        num_bytes += plan.checkpoint.entries[name].nbytes
        shards.setdefault(f"float-{num_bytes // _COPIED_SHARD_BYTES:03}", []).append(name)
    return shards


def _round_blocks(plan: Plan, writer: CheckpointWriter, progress: ProgressCallback) -> None:
    def round_layers(block: Block) -> Iterator[Weight]:
        for layer in block.layers:
            weight = layer.load_weight()
            yield (
                plan.recipe.grid.quantize_weight(weight, plan.num_threads)
                if layer.name in plan.selected_layers
                else weight
            )

    for count, block in enumerate(plan.blocks, 1):
        if not writer.has_shard(block.key):
            writer.write_shard(block.key, round_layers(block), block.load_tensors())
        progress("Rounding", count, len(plan.blocks))


def _calibrate_blocks(
    plan: Plan, samples: list[Sample], writer: CheckpointWriter, journal: Journal, progress: ProgressCallback
) -> Progress:
    from lowbit.quantizer.calibration.runner import CalibrationRunner
    from lowbit.quantizer.calibration.samples import add_synthetic_images

    num_blocks = len(plan.blocks)
    completed, streams = journal.load_state()
    if not all(writer.has_shard(block.key) for block in plan.blocks[: completed.parts]):
        logger.warning("A shard that was written is gone, so quantizing starts again.")
        completed = Progress()
    remaining_blocks = plan.blocks[completed.parts :]
    if not remaining_blocks:
        return completed
    for block in remaining_blocks:  # loading validates, so a NaN is found now and not after hours
        block.load_tensors()
        for layer in block.layers:
            layer.load_weight()
    samples = add_synthetic_images(plan, samples or _generate_samples(plan, writer, journal, progress))
    runner = CalibrationRunner(plan, samples)
    if completed.parts:
        logger.info("Resuming after %d of %d blocks", completed.parts, num_blocks)
        runner.restore_streams(plan.blocks[completed.parts - 1], streams)
    del streams
    save_time = time.monotonic()
    for block in remaining_blocks:
        progress("Quantizing", completed.parts, num_blocks)
        weights, tensors, error, notes = runner.quantize_block(block)
        writer.write_shard(block.key, weights, tensors)
        del weights
        block_errors = completed.block_errors + ([] if block.is_vision else [error])
        completed = Progress(completed.parts + 1, block_errors, completed.notes + notes)
        if completed.parts < num_blocks and time.monotonic() - save_time >= SAVE_INTERVAL_SECONDS:
            journal.save_state(completed, runner.export_streams())
            save_time = time.monotonic()
    progress("Quantizing", completed.parts, num_blocks)
    return completed


def _generate_samples(
    plan: Plan, writer: CheckpointWriter, journal: Journal, progress: ProgressCallback
) -> list[Sample]:
    from lowbit.quantizer.calibration.self_calibration import generate_windows

    windows = journal.load_windows()
    if windows is None:
        windows = generate_windows(plan, partial(progress, "Writing calibration text"))
        writer.snapshot.require_unchanged()
        journal.save_windows(windows)
    return [Sample(window) for window in windows]
