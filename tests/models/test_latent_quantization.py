import numpy as np

from lowbit import LLM
from tests.support.tiny import edit_tensors, tiny_prompt, write_tiny


def test_quantization_on_load_excludes_kv_b_proj(tmp_path):
    """Scaling a column of kv_b_proj and its norm weight inversely changes the logits only if it is quantized."""

    def compute_logits():
        with LLM(tmp_path, threads=1, dtype="float32", quantization="w4a16") as llm:
            return llm.logits(tiny_prompt().tolist())

    def rescale_latent_column(tensors):
        for index in range(2):
            tensors[f"model.layers.{index}.self_attn.kv_b_proj.weight"][:, 0] *= 64
            tensors[f"model.layers.{index}.self_attn.kv_a_layernorm.weight"][0] /= 64
        return tensors

    write_tiny(tmp_path, "deepseek_v2", kv_lora_rank=64)
    expected = compute_logits()
    edit_tensors(tmp_path, rescale_latent_column)
    np.testing.assert_allclose(compute_logits(), expected, atol=1e-4)
