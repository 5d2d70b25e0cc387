"""The tensor names and layouts that real files have, and files that contradict their config."""

import weakref
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from lowbit.core.errors import LowbitError
from lowbit.core.quantization import round_to_nearest
from lowbit.core.weight import WeightRef, WeightRole
from lowbit.formats.source import Checkpoint
from lowbit.graph.backend import Precision
from tests.support.steps import LIMITS, LoadedModel, logits_of, make_prompt_batch, relative_error, torch_and_best_cpu
from tests.support.tiny import edit_config, edit_tensors, tiny_prompt, transformers_logits, write_tiny

pytestmark = torch_and_best_cpu

PROMPT = tiny_prompt(40)
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def assert_logits(directory, make_backend, expected):
    assert relative_error(logits_of(directory, make_backend, PROMPT), expected) < 1e-4


def compute_edited_logits(directory, make_backend, edit):
    """Return the logits with each `WeightRef` replaced by the result of `edit` on it."""

    class EditedCheckpoint(Checkpoint):
        def open_weight(self, module, shape, role, *, bias=False):
            return edit(super().open_weight(module, shape, role, bias=bias))

    with closing(make_backend(Precision(reference=True))) as backend:
        return LoadedModel(EditedCheckpoint(directory), backend, LIMITS)(make_prompt_batch(PROMPT))


def split_granite_projections(name, tensor):
    module, _, stack = name.removesuffix(".weight").rpartition(".")
    projections = {"input_linear": ("gate_proj", "up_proj"), "output_linear": ("down_proj",)}.get(stack)
    if projections is None:
        return {name: tensor}
    return {
        f"{module}.experts.{index}.{projection}.weight": rows
        for index, expert in enumerate(tensor)
        for projection, rows in zip(projections, expert.chunk(len(projections)), strict=True)
    }


def unstack_granite_experts(name, tensor):
    if tensor.ndim < 3:
        return {name: tensor}
    return {name.replace(".weight", f".experts.{index}.weight"): expert for index, expert in enumerate(tensor)}


def rename_mixtral_experts(name, tensor):
    for old, new in {
        "block_sparse_moe": "mlp",
        ".w1.": ".gate_proj.",
        ".w2.": ".down_proj.",
        ".w3.": ".up_proj.",
    }.items():
        name = name.replace(old, new)
    return {name: tensor}


@pytest.mark.parametrize(
    ("family", "rewrite"),
    [
        ("granitemoe", split_granite_projections),
        ("granitemoe", unstack_granite_experts),
        ("mixtral", rename_mixtral_experts),
    ],
)
def test_experts_load_under_quantizer_names(make_backend, tmp_path, family, rewrite):
    expected = transformers_logits(write_tiny(tmp_path, family), PROMPT)
    before = set(Checkpoint(tmp_path).entries)
    edit_tensors(tmp_path, lambda tensors: {k: v for item in tensors.items() for k, v in rewrite(*item).items()})
    assert set(Checkpoint(tmp_path).entries) != before
    assert_logits(tmp_path, make_backend, expected)


@pytest.mark.parametrize(
    ("family", "settings", "dropped", "message"),
    [
        ("qwen3_moe", {}, "1.mlp.experts.4.", r"layers\.1\.mlp\.experts\.4 is missing.*'num_experts' is 6"),
        ("mixtral", {}, "experts.2.w1", r"experts\.2\.w1\.weight' is missing"),
        ("deepseek_v2", {"n_routed_experts": 8}, None, r"has the expert .*experts\.8, but .*'n_routed_experts' is 8"),
        ("mixtral", {"num_local_experts": 7}, None, r"experts\.6 is missing.*'num_local_experts' is 7"),
        ("granitemoe", {"num_local_experts": 5}, None, r"input_linear.*\[6, .*\[5, "),
        ("deepseek_v3", {}, "e_score", "e_score_correction_bias' is missing"),
        ("lfm2", {"conv_L_cache": 4}, None, r"conv\.conv\.weight' has the shape"),
        ("lfm2", {"layer_types": ["conv", "conv"]}, None, r"layers\.1\.conv\.in_proj\.weight' is missing"),
        ("llama", {}, "lm_head", "lm_head.weight' is missing"),
        ("llama", {"num_hidden_layers": 1}, None, r"layers\.1\..*left over"),
        ("llama", {"num_hidden_layers": 10_000}, None, r"layers\.2\.input_layernorm\.weight' is missing"),
        ("llama", {"vocab_size": 2**24, "hidden_size": 2**24, "head_dim": 16}, None, "lm_head.weight' has the shape"),
    ],
)
def test_tensors_contradicting_config_are_refused(make_backend, tmp_path, family, settings, dropped, message):
    edit_config(write_tiny(tmp_path, family), **settings)
    edit_tensors(tmp_path, lambda tensors: {k: v for k, v in tensors.items() if not dropped or dropped not in k})
    with pytest.raises(LowbitError, match=message):
        logits_of(tmp_path, make_backend, PROMPT)


@pytest.mark.parametrize(
    "edit",
    [
        lambda tensors: tensors | {HEAD: tensors[EMBEDDING]},
        lambda tensors: tensors | {HEAD: tensors[EMBEDDING].flip(0)},
        lambda tensors: {HEAD if name == EMBEDDING else name: tensor for name, tensor in tensors.items()},
    ],
    ids=["second copy", "different head", "head only"],
)
def test_tied_embeddings_load_as_in_transformers(make_backend, tmp_path, edit):
    edit_tensors(write_tiny(tmp_path, tie_word_embeddings=True), edit)
    assert_logits(tmp_path, make_backend, transformers_logits(tmp_path, PROMPT))


@pytest.mark.parametrize("quantized", ["lm_head", "model.embed_tokens"])
def test_quantized_tied_matrix_is_used_as_stored(make_backend, tmp_path, quantized):
    edit_tensors(write_tiny(tmp_path, tie_word_embeddings=True), lambda tensors: tensors | {HEAD: tensors[EMBEDDING]})
    weight = Checkpoint(tmp_path).open_weight(quantized, (131, 64), WeightRole.LINEAR).load_weight()
    rounded = round_to_nearest(weight, 4, 32)
    logits = compute_edited_logits(
        tmp_path, make_backend, lambda ref: WeightRef.from_weight(rounded, ref.role) if ref.name == quantized else ref
    )
    edit_tensors(tmp_path, lambda tensors: tensors | {f"{quantized}.weight": torch.tensor(rounded.dequantize())})
    assert relative_error(logits, transformers_logits(tmp_path, PROMPT)) < 1e-4


def test_mtp_layer_is_skipped_only_if_declared(make_backend, tmp_path):
    expected = transformers_logits(write_tiny(tmp_path, "deepseek_v3"), PROMPT)
    extra = {f"model.layers.2.{name}.weight": torch.ones(3) for name in ("eh_proj", "enorm", "shared_head.head")}
    edit_tensors(tmp_path, lambda tensors: tensors | extra)
    assert_logits(tmp_path, make_backend, expected)
    edit_config(tmp_path, num_nextn_predict_layers=0)
    with pytest.raises(LowbitError, match=r"layers\.2\..*left over"):
        logits_of(tmp_path, make_backend, PROMPT)


def test_uncounted_layer_is_not_skipped_as_mtp_layer(make_backend, tmp_path):
    edit_config(write_tiny(tmp_path, "deepseek_v3"), num_hidden_layers=1, num_nextn_predict_layers=1)
    with pytest.raises(LowbitError, match=r"layers\.1\..*left over"):
        logits_of(tmp_path, make_backend, PROMPT)


@pytest.mark.parametrize("prefix", ["", "module."])
def test_smoothed_norm_applies_bias(make_backend, tmp_path, prefix):
    expected = transformers_logits(write_tiny(tmp_path, "qwen2"), PROMPT)

    def smooth_norm(tensors):
        """Halve and shift a norm's output, and undo both in the layers that read it."""
        norm = "model.layers.0.input_layernorm."
        shift = torch.linspace(-1, 2, 64)
        tensors |= {f"{norm}{prefix}weight": tensors[f"{norm}weight"] / 2, f"{norm}{prefix}bias": shift}
        for layer in (f"model.layers.0.self_attn.{name}_proj" for name in "qkv"):
            tensors[f"{layer}.weight"] *= 2
            tensors[f"{layer}.bias"] -= tensors[f"{layer}.weight"] @ shift
        return tensors

    edit_tensors(tmp_path, smooth_norm)
    assert_logits(tmp_path, make_backend, expected)


def test_latent_attention_applies_kv_b_proj_bias(make_backend, tmp_path):
    """Static msModelSlim layers have one whatever the architecture. Here it undoes a shift of the latent."""
    expected = transformers_logits(write_tiny(tmp_path, "deepseek_v2"), PROMPT)
    shift = torch.linspace(-1, 2, 32)
    edit_tensors(tmp_path, lambda tensors: tensors | {"model.layers.0.self_attn.kv_a_layernorm.bias": shift})

    def add_bias(ref):
        if not ref.name.endswith("0.self_attn.kv_b_proj"):
            return ref
        weight = ref.load_weight()
        return WeightRef.from_weight(replace(weight, bias=-weight.codes @ shift.numpy()), ref.role)

    assert relative_error(compute_edited_logits(tmp_path, make_backend, add_bias), expected) < 1e-4


def test_weights_are_loaded_largest_first_and_released(make_backend, tmp_path):
    live_codes = weakref.WeakValueDictionary()
    load_order = []

    def track_loads(ref):
        def load_slice(rows, columns):
            sublayer = ".".join(ref.name.split(".")[:4])
            assert all(name.startswith(sublayer) for name in live_codes)
            weight = ref.load_slice(rows, columns)
            live_codes[ref.name] = codes = weight.codes.copy()
            load_order.append(ref.name)
            return replace(weight, codes=codes)

        return replace(ref, load_slice=load_slice)

    compute_edited_logits(write_tiny(tmp_path, "deepseek_v3"), make_backend, track_loads)
    assert set(load_order[:2]) == {"lm_head", "model.embed_tokens"}
