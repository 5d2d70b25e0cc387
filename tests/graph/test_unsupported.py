"""Every back end refuses by name what it does not implement, also inside a pattern that it would fuse."""

from contextlib import closing
from dataclasses import dataclass, field, make_dataclass, replace

import numpy as np
import pytest

from lowbit.core.errors import LowbitError
from lowbit.graph.backend import Precision
from lowbit.graph.ops import Activate, Attention, Linear, Norm, Value, WriteKVCache
from lowbit.graph.specs import Activation, AttentionSpec, Rope, Routing
from tests.graph.graphs import SIZE, RandomOps, each_device, make_graph

pytestmark = each_device


@dataclass(frozen=True, eq=False, repr=False)
class Softplus(Value):
    x: Value


def add_optional_field(base, **options):
    """Return a subclass of `base` with the field `softcap`, as a later version might define it."""
    fields = [("softcap", float | None, field(default=None, kw_only=True))]
    return make_dataclass(f"Capped{base.__name__}", fields, bases=(base,), frozen=True, **options)


@pytest.fixture
def assert_refused(make_backend, reference, bound):
    def assert_refused(output, name):
        with closing(make_backend(Precision(reference))) as backend, pytest.raises(LowbitError, match=name):
            backend.load_graph(make_graph(output))

    return assert_refused


def test_backend_refuses_unknown_operation(assert_refused):
    assert_refused(Softplus(RandomOps().embed_tokens()), "Softplus")


@pytest.mark.parametrize("pattern", ["alone", "linear", "gated", "experts"])
def test_backend_refuses_unknown_activation(assert_refused, pattern):
    ops = RandomOps()
    x = ops.embed_tokens()
    outputs = {
        "alone": Activate(x, "mish"),
        "linear": Activate(ops.apply_linear(x), "mish"),
        "gated": Activate(ops.apply_linear(x), "mish") * ops.apply_linear(x),
        "experts": x + ops.apply_experts(x, activation="mish"),
    }
    assert_refused(outputs[pattern], "mish")


def test_backend_refuses_unknown_norm_kind(assert_refused):
    ops = RandomOps()
    x = ops.embed_tokens()
    assert_refused(Norm(x + x, "group", ops.make_tensor(SIZE), 1e-5), "group")


@pytest.mark.parametrize("pattern", ["alone", "activated", "gated", "residual", "merged"])
def test_backend_refuses_linear_subclass(assert_refused, pattern):
    ops = RandomOps()
    x = ops.embed_tokens()
    linear = add_optional_field(Linear, eq=False)(x, ops.make_weight(), softcap=30.0)
    outputs = {
        "alone": linear,
        "activated": Activate(linear, Activation.GELU),
        "gated": Activate(linear, Activation.SILU) * ops.apply_linear(x),
        "residual": x + linear,
        "merged": linear * ops.apply_linear(x),
    }
    assert_refused(outputs[pattern], "CappedLinear")


def test_backend_refuses_norm_subclass(assert_refused):
    ops = RandomOps()
    x = ops.embed_tokens()
    norm = add_optional_field(Norm, eq=False)(x + x, "rms", ops.make_tensor(SIZE), 1e-5, softcap=30.0)
    assert_refused(ops.apply_linear(norm), "CappedNorm")


@pytest.mark.parametrize("owner", ["spec", "rope"])
def test_backend_refuses_unknown_attention_field(assert_refused, owner):
    frequencies = np.ones(SIZE // 2, np.float32)
    if owner == "spec":
        spec = add_optional_field(AttentionSpec)(1, 1, SIZE, 1.0, Rope(frequencies), softcap=30.0)
    else:
        spec = AttentionSpec(1, 1, SIZE, 1.0, add_optional_field(Rope, eq=False)(frequencies, softcap=30.0))
    x = RandomOps().embed_tokens()
    assert_refused(Attention(x, WriteKVCache(x, x, spec), spec), "softcap")


@pytest.mark.parametrize(
    ("routing", "name"),
    [(add_optional_field(Routing)(2, softcap=30.0), "softcap"), (Routing(2, scoring="sparsemax"), "sparsemax")],
)
def test_backend_refuses_unknown_routing(assert_refused, routing, name):
    ops = RandomOps()
    x = ops.embed_tokens()
    assert_refused(x + replace(ops.apply_experts(x), routing=routing), name)
