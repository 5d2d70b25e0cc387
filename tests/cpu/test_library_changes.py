"""What the CPU back end assumes of Numba, llvmlite and NumPy."""

import re

import numba
import pytest
from llvmlite import binding as llvm

from lowbit.backends.cpu import isa
from lowbit.backends.cpu.compiler import object_cache, translation
from lowbit.core.errors import LowbitError


def test_translate_names_numba_version_when_its_interface_changes(monkeypatch):
    monkeypatch.setattr(numba, "__version__", "0.99.0")
    monkeypatch.delattr(translation.compiler, "compile_extra")
    with pytest.raises(LowbitError, match=r"Numba 0\.99\.0.*compile_extra.*pip install 'numba=="):
        translation.translate(lambda: None, ())


@pytest.mark.parametrize(("has_dot_product", "expected"), [(True, "neon"), (False, "generic")])
def test_arm_instruction_set_follows_cpu_features(monkeypatch, has_dot_product, expected):
    monkeypatch.setattr(isa, "X86", False)
    monkeypatch.setitem(isa.__cpu_features__, "ASIMDDP", has_dot_product)
    assert isa.list_supported_isas()[-1].name == expected


def test_entry_point_keeps_stack_alignment_through_llvmlite():
    module = llvm.parse_assembly(object_cache._generate_entry_point("entry", "kernel", (int,)))
    assert re.search(r"alignstack\W64", str(module))
