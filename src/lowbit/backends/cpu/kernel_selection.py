"""How the fast path runs a weight. It imports no kernel, so that `lowbit inspect` can call it."""

from lowbit.core.weight import WeightRef, WeightRole
from lowbit.graph.backend import Precision


def is_quantized_on_load(weight: WeightRef, precision: Precision) -> bool:
    """Return whether `weight` is a float head that the back end holds as int8."""
    is_float_head = weight.role == WeightRole.HEAD and weight.scheme.kind == "float"
    return is_float_head and precision.weight_only and not precision.reference


def describe_kernel(weight: WeightRef, precision: Precision) -> str:
    """Return the kernel and the input type that the fast path uses for `weight`."""
    if weight.role == WeightRole.EMBEDDING:
        return "row lookup"
    if weight.role == WeightRole.ABSORBED:
        return "float, absorbed into attention"
    if is_quantized_on_load(weight, precision):
        return "integer, int8 head"
    if weight.scheme.kind == "int":
        return f"integer, {weight.scheme.activations or 'int8 inputs in groups'}"
    return f"float, {weight.scheme.activations or 'float inputs'}"
