"""GPTQ, as AutoGPTQ and GPTQModel write it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lowbit.core.arrays import Array, ceil_div, pack_fields
from lowbit.core.config import Config
from lowbit.core.errors import LowbitError
from lowbit.core.scheme import Scheme
from lowbit.core.weight import Weight, WeightRole
from lowbit.formats.layouts.packing import count_words, read_packed_columns, unpack_codes
from lowbit.formats.layouts.reader import LayerTensors, StoredLayer
from lowbit.formats.layouts.settings import read_choice, read_group_size, require_unset
from lowbit.formats.layouts.writer import (
    HEAD_MODULE,
    LayerLayout,
    LayerSpec,
    Manifest,
    get_float16_scales,
    get_zeros,
    make_name_pattern,
)
from lowbit.formats.patterns import LayerPatterns
from lowbit.formats.safetensors.store import FLOAT_DTYPES

_NUM_SAMPLED_ROWS = 128
_MIN_SAMPLED_ROWS = 32
_MAX_STANDARD_ERROR = 0.08  # of the mean code offset, in quantization steps
_MAX_SHIFT_DISTANCE = 0.3  # from the mean code offset to the one that the wrong version would give
_MAX_TRAINED_SPREAD = 0.27  # random codes, as in a test model, have a standard deviation of 0.29 of their range


@dataclass(frozen=True)
class _LayerSettings:
    bits: int
    group_size: int | None
    symmetric: bool | None
    """None if an old config does not state it."""
    act_order: bool


def _parse_layer_settings(settings: Config) -> _LayerSettings:
    read_choice(settings, "pack_dtype", ["int32", "torch.int32"], "int32")
    require_unset(settings, "is_marlin_format", "adapter", "rotation")
    return _LayerSettings(
        bits=read_choice(settings, "bits", [2, 3, 4, 8]),
        group_size=read_group_size(settings, "group_size", -1),
        symmetric=settings.get("sym", bool) if "sym" in settings else None,
        act_order=settings.get("desc_act", bool, False) and not settings.get("static_groups", bool, False),
    )


class GptqReader:
    name = "gptq"
    weight_only = True

    def __init__(self, settings: Config) -> None:
        key = "checkpoint_format" if "checkpoint_format" in settings else "format"
        self._version = read_choice(settings, key, ["gptq", "gptq_v2"], "gptq")
        # What the zero points gain if they are in the other version than the declared one.
        self._wrong_version_shift = 1 if self._version == "gptq" else -1
        self._default_settings = _parse_layer_settings(settings)
        overrides = []
        dynamic = settings.section("dynamic")
        for rule in dynamic.values:
            if not rule.startswith("-:"):  # a float layer is recognized by its tensors
                changes = dynamic.section(rule)
                merged = Config(changes.origin, {**settings.values, **changes.values})
                overrides.append((rule.removeprefix("+:"), _parse_layer_settings(merged)))
        self._overrides = LayerPatterns(settings, "dynamic", overrides)
        self._offset_estimator = _OffsetEstimator()

    def open_layer(self, tensors: LayerTensors) -> StoredLayer | None:
        if not tensors.has_tensor("qweight"):
            return None
        settings = self._overrides.find_value(tensors) or self._default_settings
        bits, group_size = settings.bits, settings.group_size
        num_groups = tensors.count_groups(group_size)
        qweight = tensors.open_words("qweight", count_words(tensors.columns, bits), tensors.rows)
        scales = tensors.open_tensor("scales", FLOAT_DTYPES, num_groups, tensors.rows)
        qzeros = tensors.open_words("qzeros", num_groups, count_words(tensors.rows, bits))
        has_index = tensors.has_tensor("g_idx") or (settings.act_order and group_size)
        read_group_index = tensors.open_group_index("g_idx", group_size) if has_index else lambda: None

        def read_codes(rows: range, columns: range) -> Array:
            return read_packed_columns(lambda words: qweight.read_slice(words, rows).T, bits, columns)

        def sample_offsets(zeros: Array) -> Array:
            """Return float32 [rows, K]: the codes minus their zero points, for evenly spaced rows."""
            rows = slice(None, None, ceil_div(tensors.rows, _NUM_SAMPLED_ROWS))
            groups = read_group_index()
            if groups is None:
                groups = np.arange(tensors.columns) // min(group_size or tensors.columns, tensors.columns)
            codes = unpack_codes(qweight.read_all().T[rows], bits, tensors.columns)
            offsets: Array = codes.astype(np.float32) - zeros[rows][:, groups]
            return offsets

        def read_zeros() -> Array:
            zeros = self._decode_zeros(tensors, settings, qzeros.read_all().view(np.uint32)).T
            if not settings.symmetric and not self._offset_estimator.is_finished:
                mean_offset = self._offset_estimator.add_samples(sample_offsets(zeros), bits)
                if mean_offset is not None and abs(mean_offset + self._wrong_version_shift) < _MAX_SHIFT_DISTANCE:
                    raise self._make_version_error(tensors)
            return zeros

        scheme = Scheme("int", bits, group_size)
        return StoredLayer(scheme, read_codes, lambda: scales.read_all().T, read_zeros, read_group_index)

    def _decode_zeros(self, tensors: LayerTensors, settings: _LayerSettings, words: Array) -> Array:
        """Return uint8 [groups, N]. Version 1 stores the zero point minus one."""
        bits = settings.bits
        midpoint = 2 ** (bits - 1)
        if self._version == "gptq_v2":
            zeros = unpack_codes(words, bits, tensors.rows)
        elif bits == 3:
            zeros = (unpack_codes(words, bits, tensors.rows) + 1) & 7
        else:  # The ones were subtracted from the whole word, so a zero point of 0 borrowed from its neighbor.
            zeros = unpack_codes(words + np.uint32(0xFFFF_FFFF // (2**bits - 1)), bits, tensors.rows)
        if settings.symmetric is not False and (zeros != midpoint).any():
            if (zeros == midpoint + self._wrong_version_shift).all():
                raise self._make_version_error(tensors)
            if settings.symmetric:
                problem = f"holds zero points other than {midpoint}, which contradicts 'sym': true"
                hint = "Fix 'sym' or 'checkpoint_format' in the quantization config"
                raise tensors.make_error("qzeros", problem, hint)
        return zeros

    def _make_version_error(self, tensors: LayerTensors) -> LowbitError:
        other_version = "gptq_v2" if self._version == "gptq" else "gptq"
        return tensors.make_error(
            "qzeros",
            f"holds zero points that contradict the declared GPTQ version, '{self._version}'",
            f"Set 'checkpoint_format' to '{other_version}' in the quantization config",
        )


class _OffsetEstimator:
    """Estimates the mean offset of codes from their zero points, which is zero for trained weights.

    At 8 bits a step is small relative to the weights' spread, so the estimate can need samples of several layers.
    """

    def __init__(self) -> None:
        self._row_means: list[float] = []
        self.is_finished = False

    def add_samples(self, offsets: Array, bits: int) -> float | None:
        """Return the mean once its standard error is small enough. Random codes finish without an estimate."""
        if offsets.std() > _MAX_TRAINED_SPREAD * 2**bits:
            self.is_finished = True
            return None
        self._row_means += offsets.mean(axis=1).tolist()
        num_rows = len(self._row_means)
        standard_error = float(np.std(self._row_means)) / num_rows**0.5
        self.is_finished = num_rows >= _MIN_SAMPLED_ROWS and standard_error < _MAX_STANDARD_ERROR
        return float(np.mean(self._row_means)) if self.is_finished else None


class GptqWriter:
    """Writes version 1, which every engine reads."""

    name = "gptq"
    file_stem = "model"

    def find_unsupported_reason(self, layer: LayerSpec, first_layout: LayerLayout) -> str | None:
        scheme = layer.layout.scheme
        if scheme.kind != "int" or scheme.activations:
            return f"it is {scheme}, and GPTQ has only integer weights with float inputs"
        codes_per_word = 32 // scheme.bits
        if layer.rows % codes_per_word or layer.columns % codes_per_word:
            shape = f"{layer.rows} outputs and {layer.columns} inputs"
            return f"it has {shape}, and GPTQ packs both in runs of {codes_per_word}"
        if layer.role == WeightRole.EMBEDDING:
            return "it is quantized, and GPTQ keeps the embedding in float"
        return None

    def encode_weight(self, weight: Weight, role: WeightRole, dtype: np.dtype[Any]) -> dict[str, Array]:
        bits = weight.scheme.bits
        codes = weight.codes
        zeros = get_zeros(weight)
        scales = get_float16_scales(self.name, weight)
        groups = weight.get_input_groups()
        is_mirrored = zeros == 0
        if is_mirrored.any():
            # Version 1 stores the zero point minus one. Mirroring a group keeps its values, and maps 0 to the maximum.
            max_code = np.uint8(2**bits - 1)
            codes = codes ^ pack_fields(is_mirrored[:, groups] * max_code, bits)
            zeros = np.where(is_mirrored, max_code, zeros)
            scales = np.where(is_mirrored, -scales, scales)
        return {
            "qweight": codes.view(np.int32).T,
            "qzeros": pack_fields(zeros.T - np.uint8(1), bits).view(np.int32),
            "scales": scales.T,
            "g_idx": groups.astype(np.int32),
        }

    def build_json_files(self, manifest: Manifest) -> dict[str, dict[str, Any]]:
        layouts = manifest.layouts
        default_scheme = manifest.get_default_layout().scheme
        settings = {
            "quant_method": "gptq",
            "checkpoint_format": "gptq",
            **_describe_scheme(default_scheme),
            "sym": all(layout.symmetric for layout in layouts.values()),
            "desc_act": any(layout.act_order for layout in layouts.values()),
            "lm_head": any(manifest.roles[name] == WeightRole.HEAD for name in layouts),
            "pack_dtype": "int32",
        }
        dynamic: dict[str, dict[str, int]] = {}
        for name in manifest.float_layers:
            if name != HEAD_MODULE:  # the key `lm_head` excludes it
                dynamic[f"-:{make_name_pattern(name)}"] = {}
        for name, layout in layouts.items():
            if layout.scheme != default_scheme:
                dynamic[f"+:{make_name_pattern(name)}"] = _describe_scheme(layout.scheme)
        if dynamic:
            settings["dynamic"] = dynamic
        return {"config.json": {"quantization_config": settings}, "quantize_config.json": settings}


def _describe_scheme(scheme: Scheme) -> dict[str, int]:
    return {"bits": scheme.bits, "group_size": scheme.group_size or -1}
