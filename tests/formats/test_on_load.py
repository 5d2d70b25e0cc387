import numpy as np
import pytest

from lowbit.core.errors import LowbitError
from lowbit.core.scheme import Scheme
from lowbit.core.weight import WeightRole
from lowbit.formats.on_load import apply_quantization
from lowbit.formats.source import Checkpoint
from tests.formats.layers import MODULE, SingleLayerCheckpoint, load_weight, make_random_matrix
from tests.support.writers import WRITERS, write_checkpoint


@pytest.mark.parametrize(("option", "bits", "max_error"), [("w4a16", 4, 0.11), ("W8A16", 8, 0.008)])
def test_source_quantizes_layers_and_experts(tmp_path, option, bits, max_error):
    shapes = {"up.weight": (32, 128), "up.bias": (32,), "experts": (2, 32, 128), "lm_head.weight": (32, 128)}
    tensors = {name: make_random_matrix(*shape) for name, shape in shapes.items()}
    write_checkpoint(tmp_path, {}, tensors | {"extra": tensors["up.bias"]}, WRITERS["f32"])
    checkpoint = Checkpoint(tmp_path)
    applied = apply_quantization(checkpoint, option, num_threads=2)
    refs = [applied.source.open_weight("up", (32, 128), WeightRole.LINEAR, bias=True)]
    refs += applied.source.open_stacked("experts", 2, (32, 128), WeightRole.EXPERT)
    head = applied.source.open_weight("lm_head", (32, 128), WeightRole.HEAD)
    applied.source.skip_tensors("extra")
    checkpoint.check_unused_tensors()

    for ref, original in zip(refs, [tensors["up.weight"], *tensors["experts"]], strict=True):
        weight = ref.load_weight()
        assert weight.scheme == ref.scheme == Scheme("int", bits, 64)
        assert ref.num_bytes == weight.codes.nbytes + weight.scales.nbytes
        assert np.linalg.norm(weight.dequantize() - original) < max_error * np.linalg.norm(original)
    np.testing.assert_array_equal(refs[0].load_weight().bias, tensors["up.bias"])
    np.testing.assert_array_equal(head.load_weight().codes, tensors["lm_head.weight"])
    assert head.num_bytes == tensors["lm_head.weight"].nbytes
    assert applied.weight_only


@pytest.mark.parametrize("module", ["model.embed_tokens", "lm_head", "visual.proj", "self_attn.kv_b_proj", MODULE])
def test_source_chooses_bits_by_role_not_name(tmp_path, module):
    write_checkpoint(tmp_path, {}, {f"{module}.weight": make_random_matrix(8, 64)}, WRITERS["f32"])
    source = apply_quantization(Checkpoint(tmp_path), "w4a16", num_threads=1).source
    actual = {role: load_weight(source, module, (8, 64), role).scheme.bits for role in WeightRole}
    assert actual == dict.fromkeys(WeightRole, 32) | {WeightRole.LINEAR: 4, WeightRole.EXPERT: 4, WeightRole.VISION: 8}


@pytest.mark.parametrize(
    ("name", "option"),
    [("bf16", None), ("awq", "awq_marlin"), ("gptq", "GPTQ"), ("modelslim-static", "ascend"), ("fp8", "fp8")],
)
def test_vllm_option_only_asserts_format(tmp_path, name, option):
    checkpoint = Checkpoint(SingleLayerCheckpoint(tmp_path, name).save_files().directory)
    applied = apply_quantization(checkpoint, option, num_threads=1)
    assert (applied.source, applied.weight_only) == (checkpoint, name in ("awq", "gptq"))


@pytest.mark.parametrize(
    ("name", "option", "message"),
    [
        ("awq", "w4a16", r"already quantized \(awq\)"),
        ("awq", "gptq", "format is awq"),
        ("bf16", "fp8", "format is float. Use w4a16 or w8a16"),
        ("bf16", "bitsandbytes", "Unknown quantization 'bitsandbytes'"),
    ],
)
def test_mismatched_option_is_refused(tmp_path, name, option, message):
    with pytest.raises(LowbitError, match=message):
        apply_quantization(
            Checkpoint(SingleLayerCheckpoint(tmp_path, name).save_files().directory), option, num_threads=1
        )
