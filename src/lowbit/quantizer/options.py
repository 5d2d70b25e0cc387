"""The options of `quantize`, validated as far as is possible without the model."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lowbit.backends import require_torch
from lowbit.core.errors import LowbitError
from lowbit.core.validation import validate_integer
from lowbit.formats.writer import check_format_support
from lowbit.quantizer.recipe import METHODS, SCHEMES

MAX_SAMPLES = 1 << 16
PER_CHANNEL = -1

PathLike = str | os.PathLike[str]


@dataclass
class Options:
    """docs/quantizing.md describes each."""

    scheme: str = "w4a16"
    method: str = "auto"
    group_size: int | None = None
    format: str = "compressed-tensors"
    ignore: Sequence[str] = ()
    quantize_vision: bool = False
    unpacked_experts: bool = False
    calibration: PathLike | None = None
    text_column: str | None = None
    samples: int | None = None
    sequence_length: int | None = None
    device: str = "auto"
    threads: int | None = None
    no_eval: bool = False
    dry_run: bool = False
    revision: str | None = None
    download_dir: str | None = None

    def __post_init__(self) -> None:
        for flag, value, choices in (("scheme", self.scheme, list(SCHEMES)), ("method", self.method, list(METHODS))):
            if value not in choices:
                raise LowbitError(f"Unknown --{flag} {value!r:.60}. Use one of {', '.join(choices)}.")
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", str(self.device)):
            raise LowbitError(f"Unknown --device {self.device!r:.60}. Use auto, cpu, cuda or cuda:N.")
        self.ignore = [self.ignore] if isinstance(self.ignore, str) else self.ignore
        if not isinstance(self.ignore, Sequence) or not all(isinstance(pattern, str) for pattern in self.ignore):
            raise LowbitError(f"ignore must be a list of patterns, not {self.ignore!r:.60}.")
        self._check_numbers()
        check_format_support(self.format, SCHEMES[self.scheme], symmetric=self.symmetric)
        self._check_calibration()

    @property
    def symmetric(self) -> bool:
        return not self.scheme.endswith("-asym")

    @property
    def needs_calibration(self) -> bool:
        activations = SCHEMES[self.scheme].activations
        return self.method != "rtn" or bool(activations and activations.static)

    def _check_numbers(self) -> None:
        for name, minimum in (("samples", 1), ("sequence_length", 2), ("threads", 1), ("group_size", PER_CHANNEL)):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, validate_integer(f"--{name.replace('_', '-')}", value, minimum))
        if (self.samples or 0) > MAX_SAMPLES:
            raise LowbitError(f"--samples is {self.samples}, and the limit is {MAX_SAMPLES}. Lower it.")
        if self.group_size in (None, PER_CHANNEL):
            return
        if SCHEMES[self.scheme].activations:
            raise LowbitError(f"The scheme {self.scheme} has one scale for each output. Omit --group-size.")
        if not self.group_size or self.group_size % 8:
            raise LowbitError(
                f"--group-size must be a multiple of 8 that divides every layer, such as 32, 64 or 128, or "
                f"{PER_CHANNEL} for one scale per output, not {self.group_size}. Omit it to have it chosen."
            )

    def _check_calibration(self) -> None:
        if self.text_column is not None and self.calibration is None:
            raise LowbitError("--text-column names a column of the --calibration file. Pass both, or neither.")
        if not self.needs_calibration:
            return
        subject = f"The scheme {self.scheme}" if self.method == "rtn" else f"The method {self.method}"
        require_torch(f"{subject} needs PyTorch. Without it, --method rtn works for every scheme but w8a8-static.")
        if self.calibration is not None:
            if not isinstance(self.calibration, str | os.PathLike):
                raise LowbitError(f"calibration must be the path of a file, not {self.calibration!r:.60}.")
            self.calibration = Path(self.calibration).expanduser()
            if not os.path.exists(self.calibration):  # noqa: PTH110  # unlike Path.exists, it never raises
                raise LowbitError(f"There is no calibration file {self.calibration}. Check its path.")
