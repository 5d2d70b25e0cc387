"""AutoAWQ's GEMM layout."""

from typing import Any

import numpy as np

from lowbit.core.arrays import Array, ceil_div, unpack_fields
from lowbit.core.config import Config
from lowbit.core.scheme import Scheme
from lowbit.core.weight import Weight, WeightRole
from lowbit.formats.layouts.packing import (
    AWQ_ORDER,
    transpose_awq,
)
from lowbit.formats.layouts.reader import LayerTensors, StoredLayer
from lowbit.formats.layouts.settings import (
    read_choice,
    read_group_size,
)
from lowbit.formats.layouts.writer import (
    LayerLayout,
    LayerSpec,
    Manifest,
    describe_partial_group,
    get_float16_scales,
    get_name_suffix,
    get_zeros,
)
from lowbit.formats.safetensors.store import FLOAT_DTYPES


class AwqReader:
    name = "awq"
    weight_only = True

    def __init__(self, settings: Config) -> None:
        # `w_bit` and `q_group_size` are the keys in the older quant_config.json.
        read_choice(settings, "bits" if "bits" in settings else "w_bit", [4], 4)
        self._group_size = read_group_size(settings, "group_size" if "group_size" in settings else "q_group_size", 128)
        read_choice(settings, "zero_point", [True], True)
        for key in ("version", "format", "checkpoint_format"):
            read_choice(settings, key, ["gemm"], "gemm")

    def open_layer(self, tensors: LayerTensors) -> StoredLayer | None:
        if not tensors.has_tensor("qweight"):
            return None
        if tensors.rows % 8:
            raise tensors.make_error("qweight", f"cannot hold {tensors.rows} outputs, since AWQ packs them in eights")
        num_groups = tensors.count_groups(self._group_size)
        qweight = tensors.open_words("qweight", tensors.columns, tensors.rows // 8)
        qzeros = tensors.open_words("qzeros", num_groups, tensors.rows // 8)
        scales = tensors.open_tensor("scales", FLOAT_DTYPES, num_groups, tensors.rows)

        def read_codes(rows: range, columns: range) -> Array:
            words = qweight.read_slice(columns, range(rows.start // 8, ceil_div(rows.stop, 8)))
            first_row = rows.start % 8
            return transpose_awq(words.view(np.uint32))[first_row : first_row + len(rows)]

        def read_zeros() -> Array:
            fields = unpack_fields(qzeros.read_all(), 4, tensors.rows)
            return fields.reshape(-1, 8).take(np.argsort(AWQ_ORDER), axis=1).reshape(num_groups, tensors.rows).T

        return StoredLayer(Scheme("int", 4, self._group_size), read_codes, lambda: scales.read_all().T, read_zeros)


class AwqWriter:
    name = "awq"
    file_stem = "model"

    def find_unsupported_reason(self, layer: LayerSpec, first_layout: LayerLayout) -> str | None:
        scheme = layer.layout.scheme
        if (scheme.kind, scheme.bits) != ("int", 4) or scheme.activations:
            return f"it is {scheme}, and AWQ has only 4-bit weights with float inputs"
        if layer.layout.act_order:
            return "its groups are scattered (act-order), and AWQ has only consecutive ones"
        if scheme != first_layout.scheme:
            return f"it is {scheme} while another layer is {first_layout.scheme}, and AWQ has one group size for all"
        if layer.rows % 8:
            return f"it has {layer.rows} outputs, and AWQ packs them in eights"
        if layer.role in (WeightRole.HEAD, WeightRole.EMBEDDING):
            return "it is quantized, and AWQ keeps the embedding and the head in float"
        return describe_partial_group(layer)

    def encode_weight(self, weight: Weight, role: WeightRole, dtype: np.dtype[Any]) -> dict[str, Array]:
        return {
            "qweight": _pack_outputs(unpack_fields(weight.codes, 4, weight.columns)),
            "qzeros": _pack_outputs(get_zeros(weight)),
            "scales": get_float16_scales(self.name, weight).T,
        }

    def build_json_files(self, manifest: Manifest) -> dict[str, dict[str, Any]]:
        settings = {
            "quant_method": "awq",
            "version": "gemm",
            "bits": 4,
            "group_size": manifest.get_default_layout().scheme.group_size or -1,
            "zero_point": True,
            "modules_to_not_convert": [
                get_name_suffix(name) for name in manifest.float_layers
            ],  # matched as substrings
        }
        return {"config.json": {"quantization_config": settings}}


def _pack_outputs(fields: Array) -> Array:
    """Pack uint8 [N, M] as int32 [M, N/8]."""
    words = np.zeros((len(fields) // 8, fields.shape[1]), np.uint32)
    for field, row in enumerate(AWQ_ORDER):
        words |= fields[row::8].astype(np.uint32) << 4 * field
    return words.view(np.int32).T
