"""Serve quantized language models fast, from the checkpoints you already have."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lowbit.api.llm import LLM
    from lowbit.api.outputs import CompletionOutput, RequestOutput
    from lowbit.core.errors import LowbitError
    from lowbit.engine.sampling_params import SamplingParams, StructuredOutputsParams
    from lowbit.quantizer.pipeline import quantize

__all__ = [
    "LLM",
    "CompletionOutput",
    "LowbitError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "quantize",
]

# Imported on first use, so that the command starts quickly. `__lazy_modules__` would do that only from Python 3.15.
_MODULE_BY_NAME = {
    "LLM": "api.llm",
    "CompletionOutput": "api.outputs",
    "LowbitError": "core.errors",
    "RequestOutput": "api.outputs",
    "SamplingParams": "engine.sampling_params",
    "StructuredOutputsParams": "engine.sampling_params",
    "quantize": "quantizer.pipeline",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'lowbit' has no attribute '{name}'")
    return getattr(import_module(f"lowbit.{_MODULE_BY_NAME[name]}"), name)
