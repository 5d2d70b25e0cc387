import json

import pytest
from safetensors.numpy import load_file

from lowbit.cli import main
from tests.support.tiny import write_tiny


def test_bench_reports_workloads_and_limits(tmp_path, capsys):
    write_tiny(tmp_path, "mixtral", max_position_embeddings=1024)
    capsys.readouterr()
    assert main(["bench", str(tmp_path), "--dtype", "float32", "--rounds", "1", "--json", "--threads", "1"]) == 0
    report = json.loads(capsys.readouterr().out)
    # The keys and the values of `bound_by` are released.
    roofline_keys = ["memory_bytes_per_second", "operations_per_second", "decode_step_bytes"]
    assert list(report) == ["backend", "workloads", *roofline_keys]
    assert list(report["workloads"]) == ["prefill", "decode", "batch_decode", "batch_total"]
    for row in report["workloads"].values():
        assert list(row) == ["tokens_per_second", "limit", "bound_by"]
        assert row["limit"] > 0
        assert row["bound_by"] in ("memory", "arithmetic", "prefill and batch_decode")

    config = json.loads((tmp_path / "config.json").read_text())
    num_active_weights = 0
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        if tensor.ndim > 1 and "embed_tokens" not in name:
            fraction = config["num_experts_per_tok"] / config["num_local_experts"] if ".experts." in name else 1
            num_active_weights += fraction * tensor.size
    kv_size = config["hidden_size"] // config["num_attention_heads"] * config["num_key_value_heads"]
    num_cached_values = 160 * config["num_hidden_layers"] * 2 * kv_size
    step_bytes = 4 * (num_active_weights + num_cached_values)
    assert step_bytes <= report["decode_step_bytes"] <= 1.3 * step_bytes  # the back end pads small matrices
    step_seconds = max(
        step_bytes / report["memory_bytes_per_second"],
        2 * num_active_weights / report["operations_per_second"]["float"],
    )
    assert 1 / 1.3 <= report["workloads"]["decode"]["limit"] * step_seconds <= 1.001


@pytest.mark.parametrize(("flags", "cause"), [([], "context of 513"), (["--rounds", "0"], "--rounds")])
def test_bench_refuses_short_context_and_zero_rounds(tmp_path, capsys, flags, cause):
    assert main(["bench", str(write_tiny(tmp_path)), *flags]) == 1
    assert cause in capsys.readouterr().err
