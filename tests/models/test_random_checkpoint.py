"""The benchmarks' random checkpoints, at small sizes: they load, give finite logits, and have the expected schemes."""

import numpy as np
import pytest

from benchmarks.random_checkpoint import FORMATS, SHAPES, write_checkpoint
from lowbit.core.weight import WeightRole
from lowbit.formats.source import Checkpoint
from tests.support.steps import make_prompt_batch, make_torch_backend, relative_error, running
from tests.support.tiny import IMAGE, VIDEO, random_mm_item, tiny_prompt, transformers_logits

SMALL = {"vocab_size": 131, "num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 128}
SMALL |= {"num_attention_heads": 1, "num_key_value_heads": 1}
EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "kv_lora_rank": 32}
TOWER = {"depth": 2, "hidden_size": 160, "num_heads": 2, "intermediate_size": 108, "out_hidden_size": 128}
PROMPT = tiny_prompt(12) % 100


def make_small_config(shape):
    config = SHAPES[shape] | SMALL | (EXPERTS if "deepseek" in shape else {})
    if "vision_config" in config:
        config |= {"vision_config": config["vision_config"] | TOWER, "image_token_id": IMAGE, "video_token_id": VIDEO}
    return config


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("shape", SHAPES)
def test_random_checkpoint_loads_and_runs(tmp_path, shape, format_name):
    directory = tmp_path / "model"
    write_checkpoint(directory, make_small_config(shape), format_name)
    with running(directory, make_torch_backend) as model:
        logits = model(make_prompt_batch(PROMPT))
        if model.vision:
            assert 0.1 < model.encode_items([random_mm_item(model.vision, (1, 2, 4))]).std() < 10
            down = Checkpoint(directory).open_weight("visual.blocks.1.mlp.down_proj", (160, 108), WeightRole.VISION)
            assert (down.scheme.kind == "float") == (format_name in ("bf16", "awq", "gptq-act-order"))
    assert np.isfinite(logits).all()
    assert logits.std() > 0.1
    if format_name == "bf16":
        assert relative_error(logits, transformers_logits(directory, PROMPT)) < 1e-4
