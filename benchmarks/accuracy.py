"""The KL divergence of lowbit's fast path from float32 precision on the same stored weights."""

import argparse
from pathlib import Path

import numpy as np
import torch

from lowbit import LLM


def compute_transformers_logits(model, windows):
    from transformers import AutoModelForCausalLM, CompressedTensorsConfig

    options = {"dtype": torch.float32, "output_loading_info": True}
    if "compressed-tensors" in (Path(model) / "config.json").read_text("utf-8"):
        options["quantization_config"] = CompressedTensorsConfig(run_compressed=False)
    reference_model, loading_info = AutoModelForCausalLM.from_pretrained(model, **options)
    assert not loading_info["missing_keys"], f"transformers did not find {sorted(loading_info['missing_keys'])[:3]}"
    with torch.inference_mode():
        yield from (reference_model.float()(torch.tensor([window])).logits[0] for window in windows)


def compute_lowbit_logits(llm, windows):
    return (torch.from_numpy(llm.logits({"prompt_token_ids": window})) for window in windows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a directory")
    parser.add_argument("text", type=Path)
    parser.add_argument("-q", "--quantization")
    parser.add_argument("--kv-cache-dtype")
    parser.add_argument("--windows", type=int, default=4, help="of 512 tokens each")
    parser.add_argument("--against", choices=["transformers", "reference"], default="transformers")
    args = parser.parse_args()
    if args.quantization and args.against == "transformers":
        parser.error("transformers cannot quantize on load: add --against reference")

    llm = LLM(args.model, quantization=args.quantization, max_model_len=1024, kv_cache_dtype=args.kv_cache_dtype)
    ids = llm.get_tokenizer().encode(args.text.read_text("utf-8-sig"))
    windows = np.reshape(ids[: 512 * args.windows], (-1, 512)).tolist()
    if args.against == "transformers":
        expected = compute_transformers_logits(args.model, windows)
    else:
        reference = LLM(args.model, quantization=args.quantization, max_model_len=1024, dtype="float32")
        expected = compute_lowbit_logits(reference, windows)
    divergences = []
    for pair in zip(expected, compute_lowbit_logits(llm, windows), strict=True):
        p, q = (logits.double().log_softmax(-1) for logits in pair)
        divergences += (p.exp() * (p - q)).sum(-1).tolist()
    print(f"KL over {len(divergences)} tokens: mean {np.mean(divergences):.5f}, median {np.median(divergences):.5f}")


if __name__ == "__main__":
    main()
