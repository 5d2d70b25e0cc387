"""The instruction sets that kernels are compiled for, and the choice among them."""

import os
import platform
from dataclasses import dataclass

from llvmlite import binding as llvm
from numpy._core._multiarray_umath import __cpu_features__

from lowbit.core.errors import LowbitError

X86 = platform.machine().lower() in ("x86_64", "amd64")
ARM = platform.machine().lower() in ("aarch64", "arm64")


@dataclass(frozen=True)
class Isa:
    name: str
    cpu: str
    """LLVM's name for the baseline."""
    features: tuple[str, ...]
    linear_tile: tuple[int, int]
    """The rows, and vectors of 16 outputs, whose sums fit in the registers."""
    attention_rows: tuple[int, int]
    """The rows of attention's large and small tiles, which are two vectors wide."""
    prefers_winograd: bool = False
    """Whether vector additions are so much cheaper than multiplications that `kernels/winograd.py` is faster."""
    has_fast_bfloat16: bool = False
    """Whether it multiplies bfloat16 twice as fast as float32."""

    @property
    def converts_float16(self) -> bool:
        return "f16c" in self.features or ARM


_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_AVX512 = ("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl", "avx512vnni")
_AMD = ("avx512bf16", "gfni", "sse4a")  # no other vendor's CPUs have SSE4a
ISAS = (  # from worst to best
    Isa("generic", "x86-64" if X86 else "generic", (), (2, 1) if X86 else (4, 1), (2, 2)),
    Isa("neon", "generic", ("dotprod",), (4, 1), (2, 2)),
    Isa("avx2", "x86-64-v3", _AVX2, (4, 1), (3, 2)),
    Isa("avxvnni", "x86-64-v3", (*_AVX2, "avxvnni"), (4, 1), (3, 2)),
    Isa("avx512vnni", "x86-64-v4", (*_AVX2, *_AVX512), (4, 4), (8, 4)),
    Isa(
        "avx512vnni_amd",
        "x86-64-v4",
        (*_AVX2, *_AVX512, *_AMD),
        (4, 4),
        (8, 4),
        prefers_winograd=True,
        has_fast_bfloat16=True,
    ),
)


def list_supported_isas() -> list[Isa]:
    # LLVM does not report Arm's dot product, and `np.show_config` lists only the features that NumPy dispatches on.
    present = llvm.get_host_cpu_features() if X86 else {"dotprod": __cpu_features__.get("ASIMDDP", False)}
    return [isa for isa in ISAS if all(present.get(feature) for feature in isa.features)]


def choose_isa() -> Isa:
    """Return the best instruction set that this CPU supports, up to `LOWBIT_ISA`."""
    names = [isa.name for isa in ISAS]
    max_name = os.environ.get("LOWBIT_ISA", "").strip().lower() or names[-1]
    if max_name not in names:
        raise LowbitError(f"LOWBIT_ISA is {max_name!r}. Choose from {', '.join(names)}, or unset it.")
    return [isa for isa in list_supported_isas() if names.index(isa.name) <= names.index(max_name)][-1]
