"""Qwen2.5-VL as other tools wrote it, against what they computed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from lowbit.core.multimodal import MultimodalItem
from lowbit.formats.source import Checkpoint
from lowbit.models import read_architecture
from tests.models.test_fixtures import measure_probe_errors
from tests.support.steps import (
    BACKENDS,
    find_placeholders,
    relative_error,
    run_to_completion,
    running,
    torch_and_best_cpu,
)
from tests.support.tiny import edit_config, edit_tensors

FIXTURES = Path(__file__).parents[1] / "fixtures"
FLOAT, CT, MODELSLIM = (f"qwen2_5_vl_{name}" for name in ("float", "ct_w8a8", "modelslim_w8a8"))
# msModelSlim's `deq_scale` is rounded, and the fixture's weight-only results come from the unrounded scales.
REFERENCE_BOUNDS = {FLOAT: 1e-4, CT: 1e-4, MODELSLIM: 1e-2}
FAST_BOUNDS = {FLOAT: 2.5 * 0.013, CT: 1.8 * 0.02, MODELSLIM: 1.8 * 0.033}  # by the rule in the fixtures' README
each_fixture = pytest.mark.parametrize("name", REFERENCE_BOUNDS)
# The encoders share their kernels, so one fixture is enough for the older instruction sets.
each_fixture_and_backend = pytest.mark.parametrize(
    ("make_backend", "name"),
    [
        pytest.param(*backend.values, name, id=f"{name}-{backend.id}")
        for name in REFERENCE_BOUNDS
        for backend in (BACKENDS if name == CT else (BACKENDS[0], BACKENDS[-1]))
    ],
)


class Prompt:
    def __init__(self, name, prefix):
        stored = load_file(FIXTURES / name / "expected.safetensors")
        self.tokens = stored[f"{prefix}input_ids"][0]
        self.logits = stored[f"{prefix}logits"][0]
        self.weight_only_logits = stored.get(f"{prefix}logits_weight_only", [self.logits])[0]
        self.positions = stored[f"{prefix}position_ids"][:, 0]
        self.embeddings = stored[f"{prefix}image_embeds"]
        grids = stored[f"{prefix}image_grid_thw"]
        patches = np.split(stored[f"{prefix}pixel_values"].astype(np.float32), grids.prod(axis=1).cumsum()[:-1])
        self.mm_items = [
            MultimodalItem(rows, tuple(grid.tolist()), b"") for rows, grid in zip(patches, grids, strict=True)
        ]


def load_prompts(name):
    return [Prompt(name, prefix) for prefix in ("", "two_images.")]


def copy_fixture(name, tmp_path):
    return shutil.copytree(FIXTURES / name, tmp_path / name, copy_function=shutil.copyfile)


@each_fixture
def test_positions_are_exact(name):
    vision = read_architecture(Checkpoint(FIXTURES / name).config).vision
    for prompt in load_prompts(name):
        _, placeholders = find_placeholders(vision, prompt.tokens, prompt.mm_items)
        positions = vision.compute_positions(len(prompt.tokens), placeholders)
        assert positions.dtype == np.int32
        assert np.array_equal(positions, prompt.positions)


@each_fixture_and_backend
def test_reference_matches_stored_results(make_backend, name):
    with running(FIXTURES / name, make_backend) as model:
        for prompt in load_prompts(name):
            assert relative_error(model.encode_items(prompt.mm_items), prompt.embeddings) < REFERENCE_BOUNDS[name]
            logits = model.compute_logits(prompt.tokens, prompt.mm_items)
            assert relative_error(logits, prompt.weight_only_logits) < REFERENCE_BOUNDS[name]


@each_fixture_and_backend
def test_fast_path_is_within_bound(make_backend, name):
    with running(FIXTURES / name, make_backend, reference=False) as model:
        for prompt in load_prompts(name):
            errors = relative_error(model.compute_logits(prompt.tokens, prompt.mm_items), prompt.logits, axis=-1)
            assert np.median(errors) < FAST_BOUNDS[name]


@torch_and_best_cpu
@pytest.mark.parametrize(("name", "num_probes"), [(CT, 2), (MODELSLIM, 4)])
def test_probed_layers_match_stored_outputs(make_backend, name, num_probes):
    expected = load_file(FIXTURES / name / "expected.safetensors")
    errors = measure_probe_errors(make_backend, Checkpoint(FIXTURES / name), expected, reference=False)
    assert len(errors) == num_probes
    assert max(errors.values()) < 1e-5, errors


@torch_and_best_cpu
@pytest.mark.parametrize("full_attention_layers", [[], [0, 1, 2, 3]], ids=["all-windowed", "none-windowed"])
@pytest.mark.parametrize("name", [FLOAT, MODELSLIM])
def test_uniform_attention_type_exceeds_tolerance(make_backend, tmp_path, name, full_attention_layers):
    directory = copy_fixture(name, tmp_path)
    prompt = Prompt(name, "")
    tower = json.loads((directory / "config.json").read_text())["vision_config"]
    edit_config(directory, vision_config=tower | {"fullatt_block_indexes": full_attention_layers})
    with running(directory, make_backend) as model:
        assert relative_error(model.encode_items(prompt.mm_items), prompt.embeddings) > 0.03
        assert relative_error(model.compute_logits(prompt.tokens, prompt.mm_items), prompt.weight_only_logits) > 0.03


@torch_and_best_cpu
@pytest.mark.parametrize("name", [FLOAT, MODELSLIM])
def test_embedding_is_independent_of_other_images(make_backend, name):
    large, *others = (mm_item for prompt in load_prompts(name) for mm_item in prompt.mm_items)
    with running(FIXTURES / name, make_backend, reference=False) as model:
        expected = model.encode_items([others[0]])
        before_other = model.encode_items([others[0], others[1]])[: len(expected)]
        after_other = model.encode_items([large, others[0]])[-len(expected) :]
    assert np.array_equal(before_other, expected)
    assert np.array_equal(after_other, expected)


@torch_and_best_cpu
def test_steps_run_during_image_encoding(make_backend):
    first, second = load_prompts(FLOAT)
    with running(FIXTURES / FLOAT, make_backend) as model:
        encoding = model.vision.encode(model.encoder, first.mm_items[0])
        logits = []
        for _ in range(3):
            next(encoding)
            logits.append(model.compute_logits(second.tokens, second.mm_items))
        assert relative_error(run_to_completion(encoding), first.embeddings) < 1e-4
    assert all(relative_error(actual, second.logits) < 1e-4 for actual in logits)


@torch_and_best_cpu
@pytest.mark.parametrize("reference", [True, False])
def test_logits_are_independent_of_chunk_size(make_backend, request, reference):
    prompt = Prompt(CT, "two_images.")
    # The CPU back end promises the same bits. PyTorch's sums depend on the batch, and rounded inputs magnify that.
    bound = 0 if "torch" not in request.node.callspec.id else 1e-5 if reference else FAST_BOUNDS[CT]
    with running(FIXTURES / CT, make_backend, reference=reference) as model:
        expected = model.compute_logits(prompt.tokens, prompt.mm_items)
        for size in (1, 3, 7, 20, 33):
            actual = model.compute_logits(
                prompt.tokens, prompt.mm_items, chunk_ends=range(size, len(prompt.tokens), size)
            )
            assert relative_error(actual, expected) <= bound


def get_in_memory_name(name):
    if name.startswith("visual."):
        return f"model.{name}"
    return name.replace("model.", "model.language_model.", 1)


@torch_and_best_cpu
@pytest.mark.parametrize("renamed", [False, True], ids=["old-tensor-names", "new-tensor-names"])
@pytest.mark.parametrize("root", ["model", "model.language_model"])
def test_quantization_targets_match_both_name_layouts(make_backend, tmp_path, renamed, root):
    """A pattern must match the 8-bit group in either layout. Otherwise the 4-bit group applies, and loading fails."""
    directory = copy_fixture(CT, tmp_path)
    prompt = Prompt(CT, "")
    settings = json.loads((directory / "config.json").read_text())["quantization_config"]
    group = settings["config_groups"]["group_0"]
    settings["config_groups"] = {
        "group_0": group | {"targets": [rf"re:{root}\.layers\.0.*", rf"re:{root}\.layers\.1.*"]},
        "group_1": group | {"weights": group["weights"] | {"num_bits": 4}},
    }
    settings["ignore"] = [name if root == "model" else get_in_memory_name(name) for name in settings["ignore"]]
    edit_config(directory, quantization_config=settings)
    if renamed:
        edit_tensors(directory, lambda tensors: {get_in_memory_name(name): tensor for name, tensor in tensors.items()})
    with running(directory, make_backend) as model:
        assert relative_error(model.compute_logits(prompt.tokens, prompt.mm_items), prompt.weight_only_logits) < 1e-4
