"""How far a checkpoint's predictions are from the original's, or from its own at the reference precision."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lowbit.analysis.checkpoint_graphs import build_graphs
from lowbit.analysis.dataset import read_windows
from lowbit.analysis.layerwise import LOGIT_ROWS, LayerwiseRunner
from lowbit.api.settings import PathLike
from lowbit.api.sizing import RUNTIME_BYTES, require_memory
from lowbit.core.arrays import Array
from lowbit.core.errors import LowbitError
from lowbit.core.machine import count_usable_cores
from lowbit.formats.hub import resolve_model_directory
from lowbit.formats.source import Checkpoint
from lowbit.graph.backend import Precision
from lowbit.graph.model_graph import ModelGraph
from lowbit.models import Architecture
from lowbit.text.tokenizer import Tokenizer

logger = logging.getLogger("lowbit")

HELD_OUT_TEXT = Path(__file__).with_name("evaluate_text.txt")
"""Nothing is ever calibrated on it."""
DEFAULT_SAMPLES = 16
DEFAULT_SEQUENCE_LENGTH = 512
_MIN_SEQUENCE_LENGTH = 2
_BYTES_PER_LOGIT = 40  # both models' in float32, and four arrays of float64
_MAX_LOSS = 700.0  # a larger one overflows the perplexity


@dataclass(frozen=True)
class Report:
    """The field names are JSON keys."""

    kl: float
    """The mean over tokens of KL(original || model), in nats."""
    kl_median: float
    kl_p99: float
    top1_agreement: float
    """The fraction of tokens for which both models have the same argmax."""
    perplexity: float
    original_perplexity: float
    tokens: int
    samples: int
    sequence_length: int
    block_errors: list[float]
    """|model - original| / |original| of the hidden states after each layer. Empty if their shapes differ."""


class _Model(NamedTuple):
    name: str
    checkpoint: Checkpoint
    architecture: Architecture
    graph: ModelGraph

    def create_runner(self, windows: Array, num_threads: int, reference: bool | None) -> LayerwiseRunner:
        """If `reference` is None, use the reference precision unless the checkpoint declares input quantization."""
        if reference is None:
            reference = self.checkpoint.format == "float" or self.checkpoint.weight_only
        return LayerwiseRunner(self.graph, windows, Precision(reference, self.checkpoint.weight_only), num_threads)


type _ModelPair = tuple[_Model, _Model]
"""The evaluated model, and then the original."""


def evaluate(
    model: PathLike,
    against: PathLike | None = None,
    *,
    text: PathLike | None = None,
    text_column: str | None = None,
    samples: int | None = None,
    sequence_length: int | None = None,
    token_windows: Array | None = None,
    threads: int | None = None,
    revision: str | None = None,
    download_dir: str | None = None,
    progress: Callable[[int, int], None] = lambda completed, total: None,
) -> Report:
    """Score `model` against the model `against`, or else its fast path against its reference precision.

    `token_windows` [samples, length] replaces the text. `progress` counts layers, and the head as one more.
    """
    _require_minimum("--samples", samples, 1)
    _require_minimum("--sequence-length", sequence_length, _MIN_SEQUENCE_LENGTH)
    _require_minimum("--threads", threads, 1)
    evaluated = _open_model(model, revision=revision, download_dir=download_dir)
    original = evaluated if against is None else _open_model(against, download_dir=download_dir)
    models = evaluated, original
    if token_windows is None:
        token_windows = _make_windows(models, text, text_column, samples or DEFAULT_SAMPLES, sequence_length)
    windows = _validate_windows(models, np.asarray(token_windows))
    _require_scoring_memory(models, windows.size)
    num_threads = threads or count_usable_cores()
    runners = [
        evaluated.create_runner(windows, num_threads, reference=False if against is None else None),
        original.create_runner(windows, num_threads, reference=True if against is None else None),
    ]

    num_layers = max(evaluated.architecture.num_layers, original.architecture.num_layers)
    has_equal_depth = evaluated.architecture.num_layers == original.architecture.num_layers
    layer_errors = []
    for index in range(num_layers):
        for current, runner in zip(models, runners, strict=True):
            if index < current.architecture.num_layers:
                runner.run_layer(index)
                _require_finite(current, runner.hidden_states.values(), f"block {index}")
        if has_equal_depth and (error := _compute_relative_error(*runners)) is not None:
            layer_errors.append(error)
        progress(index + 1, num_layers + 1)
    report = _score_logits(models, runners, windows, layer_errors)
    progress(num_layers + 1, num_layers + 1)
    return report


def _require_minimum(flag: str, value: int | None, minimum: int) -> None:
    if value is not None and value < minimum:
        raise LowbitError(f"{flag} must be at least {minimum}, not {value}.")


def _open_model(name: PathLike, **get_hub_options: Any) -> _Model:
    graphs = build_graphs(Checkpoint(resolve_model_directory(os.fspath(name), **get_hub_options)))
    return _Model(os.fspath(name), graphs.checkpoint, graphs.architecture, graphs.decoder)


def _make_windows(
    models: _ModelPair, text: PathLike | None, column: str | None, num_windows: int, requested_length: int | None
) -> Array:
    evaluated, original = models
    max_context = min(model.architecture.max_context for model in models)
    length = requested_length or min(DEFAULT_SEQUENCE_LENGTH, max_context)
    _require_context(models, length)
    directories = dict.fromkeys(model.checkpoint.directory for model in models)
    tokenizers = [tokenizer for tokenizer in map(Tokenizer.load, directories) if tokenizer]
    if not tokenizers and text is not None:
        raise LowbitError(f"{evaluated.name} has no tokenizer, so it cannot read {text}. Omit --text.")
    if not tokenizers:
        logger.warning("There is no tokenizer, so random tokens are scored, and the perplexity is meaningless.")
        require_memory("Scoring this many tokens", 4 * num_windows * length, "Lower --samples.")
        vocab_size = evaluated.architecture.vocab_size
        return np.random.default_rng(0).integers(vocab_size, size=(num_windows, length), dtype=np.int32)
    path = HELD_OUT_TEXT if text is None else Path(text).expanduser()
    while not len(windows := read_windows(path, tokenizers[0], num_windows, length, column)):
        if requested_length or length // 2 < _MIN_SEQUENCE_LENGTH:
            name = "The built-in text" if text is None else path
            raise LowbitError(
                f"{name} has fewer than {length} tokens. Pass a longer --text, or lower --sequence-length."
            )
        length //= 2
    if any(tokenizers[0].pieces[token] != tokenizers[-1].pieces[token] for token in np.unique(windows).tolist()):
        raise LowbitError(
            f"{evaluated.name} and {original.name} have different tokenizers. Pass the model's original as --against."
        )
    return windows


def _validate_windows(models: _ModelPair, windows: Array) -> Array:
    evaluated, original = models
    vocab_size = evaluated.architecture.vocab_size
    if vocab_size != original.architecture.vocab_size:
        raise LowbitError(
            f"{evaluated.name} has a vocabulary of {vocab_size} tokens and {original.name} has "
            f"{original.architecture.vocab_size}, so their predictions cannot be compared. "
            "Pass the model's original as --against."
        )
    is_integer_matrix = windows.ndim == 2 and windows.dtype.kind in "iu"
    if not is_integer_matrix or not len(windows) or windows.shape[1] < _MIN_SEQUENCE_LENGTH:
        raise LowbitError(f"token_windows must be integers [samples, length of at least 2], not {list(windows.shape)}.")
    if not 0 <= windows.min() <= windows.max() < vocab_size:
        raise LowbitError(
            f"Some tokens are outside the vocabulary of {vocab_size}. Check that the tokenizer is the model's."
        )
    _require_context(models, windows.shape[1])
    return windows.astype(np.int32)


def _require_scoring_memory(models: _ModelPair, num_tokens: int) -> None:
    """Require memory for the hidden states and one layer, or at the end both heads and their logits."""
    total_hidden_size = sum(model.architecture.hidden_size for model in models)
    layer_bytes = max(model.checkpoint.nbytes // model.architecture.num_layers for model in models)
    head_bytes = models[0].architecture.vocab_size * (2 * total_hidden_size + LOGIT_ROWS * _BYTES_PER_LOGIT)
    fixed_bytes = RUNTIME_BYTES + max(layer_bytes, head_bytes)
    require_memory("Scoring", fixed_bytes, "Free some, or score on a larger machine.")
    hidden_bytes = 2 * 4 * num_tokens * total_hidden_size
    require_memory("Scoring this many tokens", fixed_bytes + hidden_bytes, "Lower --samples or --sequence-length.")


def _require_context(models: _ModelPair, length: int) -> None:
    for model in models:
        max_context = model.architecture.max_context
        if length > max_context:
            raise LowbitError(
                f"{model.name} has a context of {max_context} tokens, not {length}. Lower --sequence-length."
            )


def _require_finite(model: _Model, arrays: Iterable[Array], location: str) -> None:
    if not all(np.isfinite([values.min(), values.max()]).all() for values in arrays):
        raise LowbitError(f"{model.name} gives NaN or infinity in {location}. Download or quantize it again.")


def _compute_relative_error(evaluated: LayerwiseRunner, original: LayerwiseRunner) -> float | None:
    """Return the L2 error of the hidden states, or None if their shapes differ."""
    actual = list(evaluated.hidden_states.values())
    expected = list(original.hidden_states.values())
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return None
    squared_error = sum(_sum_squares(x - y) for x, y in zip(actual, expected, strict=True))
    squared_norm = sum(map(_sum_squares, expected))
    return float(np.sqrt(squared_error / squared_norm)) if squared_norm else 0.0


def _sum_squares(x: Array) -> float:
    return float(np.einsum("ij,ij->", x, x, dtype=np.float64))


def _score_logits(
    models: _ModelPair, runners: Sequence[LayerwiseRunner], windows: Array, layer_errors: list[float]
) -> Report:
    next_token_ids = np.roll(windows, -1, axis=1).reshape(-1)
    kl = np.empty(windows.size)
    has_same_argmax = np.empty(windows.size, bool)
    losses = np.empty((2, windows.size))
    for index, logit_pair in enumerate(zip(*(runner.iter_logits() for runner in runners), strict=True)):
        rows = slice(index * LOGIT_ROWS, (index + 1) * LOGIT_ROWS)
        for model, logits in zip(models, logit_pair, strict=True):
            _require_finite(model, [logits], "its logits")
        has_same_argmax[rows] = logit_pair[0].argmax(axis=1) == logit_pair[1].argmax(axis=1)
        log_q, log_p = map(_compute_log_softmax, logit_pair)
        losses[:, rows] = [-x[np.arange(len(x)), next_token_ids[rows]] for x in (log_q, log_p)]
        kl[rows] = np.einsum("ij,ij->i", np.exp(log_p), log_p - log_q).clip(0)
    # A window's last token has no next token.
    mean_losses = losses.reshape(2, *windows.shape)[:, :, :-1].mean(axis=(1, 2))
    perplexity, original_perplexity = np.exp(mean_losses.clip(None, _MAX_LOSS)).tolist()
    return Report(
        kl=float(kl.mean()),
        kl_median=float(np.median(kl)),
        kl_p99=float(np.quantile(kl, 0.99)),
        top1_agreement=float(has_same_argmax.mean()),
        perplexity=perplexity,
        original_perplexity=original_perplexity,
        tokens=windows.size,
        samples=len(windows),
        sequence_length=windows.shape[1],
        block_errors=layer_errors,
    )


def _compute_log_softmax(logits: Array) -> Array:
    shifted: Array = np.subtract(logits, logits.max(axis=1, keepdims=True), dtype=np.float64)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted
