import importlib.util
from dataclasses import replace

import pytest

if importlib.util.find_spec("triton") is None:  # it exists for Linux only
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    """Half its time goes on overflow checks that it never reports, and on patching itself at each inner call."""
    from triton.runtime import interpreter

    builder, call, patched = interpreter.interpreter_builder, interpreter.InterpretedFunction.__call__, set()

    def call_quickly(function, *arguments, **keywords):
        if function.fn.__module__ in patched:
            return function.rewrite()(*arguments, **keywords)
        patched.add(function.fn.__module__)
        return call(function, *arguments, **keywords)

    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call_quickly)
