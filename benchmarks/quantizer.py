"""Quantize one model with lowbit and with llm-compressor, a process at a time, and score each result.

    python benchmarks/quantizer.py MODEL --peers DIR --calibration FILE --prose FILE --code FILE --chat FILE

Each text is optional. A score is the mean KL from the original in float32, over the text's first windows. Our times
are of the whole process; llm-compressor's leave out its imports and its tokenizing.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROWS = {
    "peer-rtn": ["--method", "rtn"],
    "peer-gptq": ["--method", "gptq"],
    "peer-awq": ["--method", "awq"],
    "peer-w8a8": ["--method", "smooth-gptq"],
    "rtn": ["--method", "rtn"],
    "gptq": ["--method", "gptq"],
    "awq": ["--method", "awq"],
    "auto": [],
    "self": [],  # auto, on text that the model writes
    "w8a8": ["--scheme", "w8a8"],
}
DEFAULT_ROWS = ["peer-gptq", "gptq", "auto", "rtn", "self", "peer-w8a8", "w8a8"]
KINDS = ("prose", "code", "chat")
WINDOW = 512


def command(row, args, out):
    flags = [args.model, out, *ROWS[row]]
    if "w8a8" not in row:
        flags += ["--group-size", args.group_size]
    if "rtn" not in row:
        flags += ["--samples", args.samples]
        flags += [] if row == "self" else ["--calibration", args.calibration]
    if row.startswith("peer"):
        return [args.peers / "compressor/bin/python", Path(__file__).parent / "peers/compress.py", *flags]
    return [sys.executable, "-m", "lowbit", "quantize", *flags, "--no-eval"]


def measure(row, args, out):
    """Seconds and peak memory."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command(row, args, out))), stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{row} failed:\n{errors.read()[-3000:]}")
        if row.startswith("peer"):
            seconds = json.loads(output.readlines()[-1])["seconds"]
    return {"seconds": seconds, "peak GB": usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)}


def read_windows(path, tokenizer, count):
    """Of plain text, or of JSON Lines with `messages`."""
    text = path.read_text("utf-8")
    if path.suffix == ".jsonl":
        chats = [json.loads(line)["messages"] for line in text.splitlines() if line.strip()]
        text = "".join(tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats)
    tokens = tokenizer(text[: 16 * count * WINDOW], return_tensors="pt").input_ids[0]
    return tokens[: len(tokens) // WINDOW * WINDOW].view(-1, WINDOW)[:count]


def score(args, directories):
    """The imports come last, since a child's peak memory starts from its parent's."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def load(directory):
        model, report = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32, output_loading_info=True)
        if report["missing_keys"]:
            sys.exit(
                f"transformers cannot load {directory}: it misses {sorted(report['missing_keys'])[0]}. Use --widen."
            )
        return model

    torch.set_grad_enabled(False)
    tokenizer, original = AutoTokenizer.from_pretrained(args.model), load(args.model)
    texts = {kind: read_windows(path, tokenizer, args.windows) for kind in KINDS if (path := getattr(args, kind))}
    expected = {kind: [original(row[None]).logits[0].log_softmax(-1) for row in rows] for kind, rows in texts.items()}
    for name, directory in directories.items():
        model = widen(original, directory) if args.widen else load(directory)
        scores = {}
        for kind, rows in texts.items():
            actual = (model(row[None]).logits[0].log_softmax(-1) for row in rows)
            kl = [(p.exp() * (p - q)).sum(-1).mean() for p, q in zip(expected[kind], actual, strict=True)]
            scores[f"KL {kind}"] = torch.stack(kl).mean().item()
        del model
        yield name, scores


def widen(model, directory):
    """`model` with a weight-only directory's values in place of its own."""
    import torch

    from lowbit.formats.source import Checkpoint

    checkpoint = Checkpoint(directory)

    def read(module, shape):
        return torch.from_numpy(checkpoint.linear(module, tuple(shape)).dequantize())

    for name, values in model.named_parameters():
        module, _, part = name.rpartition(".")
        if values.ndim == 3:  # experts, which transformers stacks
            for index, expert in enumerate(values):
                layers = ("gate_proj", "up_proj") if part == "gate_up_proj" else (part,)
                for layer, rows in zip(layers, expert.chunk(len(layers)), strict=True):
                    rows.copy_(read(f"{module}.{index}.{layer}", rows.shape))
        elif checkpoint.has(f"{module}.weight_packed") and part == "weight":
            values.copy_(read(module, values.shape))
        elif values.ndim == 1:
            values.copy_(torch.from_numpy(checkpoint.tensor(name, tuple(values.shape)).astype("float32")))
    return model


def show(row, figures):
    print(f"{row:10}", *(f"{name} {value:<8.4g}" for name, value in figures.items()), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=DEFAULT_ROWS)
    parser.add_argument("--peers", type=Path, help="the directory that peers/setup.sh made")
    parser.add_argument("--calibration", type=Path)
    for kind in KINDS:
        parser.add_argument(f"--{kind}", type=Path)
    parser.add_argument("--group-size", type=int, default=64)
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--windows", type=int, default=16, help="of 512 tokens, scored from each text")
    parser.add_argument("--widen", action="store_true", help="give transformers dequantized weights, as experts need")
    parser.add_argument("--keep", type=Path, help="a directory for the results")
    args = parser.parse_args()
    for row in args.rows:
        if None in command(row, argparse.Namespace(**vars(args) | {"peers": Path()}), ""):
            parser.error(f"{row} needs --calibration")
        if row.startswith("peer") and not args.peers:
            parser.error(f"{row} needs --peers")

    with tempfile.TemporaryDirectory() as scratch:
        directories, results = {row: (args.keep or Path(scratch)) / row for row in args.rows}, {}
        for row, directory in directories.items():
            results[row] = measure(row, args, directory)
            show(row, results[row])
        if any(getattr(args, kind) for kind in KINDS):
            print()
            for row, scores in score(args, directories):
                results[row] |= scores
                show(row, results[row])
    print()
    pairs = [("rtn", "peer-rtn"), ("gptq", "peer-gptq"), ("auto", "peer-gptq"), ("awq", "peer-awq")]
    for ours, other in [*pairs, ("w8a8", "peer-w8a8"), ("self", "rtn")]:
        if ours in results and other in results:
            show(f"{ours} / {other}:", {name: value / results[other][name] for name, value in results[ours].items()})


if __name__ == "__main__":
    main()
