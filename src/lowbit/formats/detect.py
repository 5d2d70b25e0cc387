"""Detection of a model's format from its JSON files alone."""

from collections.abc import Callable, Collection
from fnmatch import fnmatchcase

from lowbit.core.config import Config
from lowbit.core.errors import LowbitError
from lowbit.formats.layouts.awq import AwqReader
from lowbit.formats.layouts.compressed_tensors import CompressedTensorsReader
from lowbit.formats.layouts.fp8 import Fp8Reader
from lowbit.formats.layouts.gptq import GptqReader
from lowbit.formats.layouts.modelslim import ModelSlimReader
from lowbit.formats.layouts.reader import Reader

_READERS: dict[str, Callable[[Config], Reader]] = {
    "awq": AwqReader,
    "gptq": GptqReader,
    "compressed-tensors": CompressedTensorsReader,
    "sparseml": CompressedTensorsReader,
    "fp8": Fp8Reader,
}
_FORMAT_HINT = "Use an AWQ, GPTQ, compressed-tensors, FP8 or msModelSlim checkpoint, or the float model with -q w4a16"


def choose_reader(config: Config, names: Collection[str], read_json: Callable[[str], Config]) -> Reader | None:
    """Return the reader for a model with this config.json and these file `names`, or None for a float model."""
    if description_file := _find_description_file(config, names):
        return ModelSlimReader(read_json(description_file))
    method, settings = read_settings(config, names, read_json)
    if method in _READERS:
        return _READERS[method](settings)
    if "model_quant_type" in settings:  # vllm-ascend once had users paste the description into config.json
        return ModelSlimReader(settings)
    if method or settings.values:
        problem = f"is {method!r:.60}, which lowbit cannot run" if method else "is missing"
        raise settings.error("quant_method", f"{problem}. {_FORMAT_HINT}")
    return None


def read_settings(config: Config, names: Collection[str], read_json: Callable[[str], Config]) -> tuple[str, Config]:
    """Return the quantization method, which is empty if none is declared, and its settings."""
    settings = _find_settings_section(config)
    method = settings.get("quant_method", str, "").lower().replace("_", "-")
    if not method and "quantization" in config:
        raise LowbitError(
            f"{config.origin} describes weights quantized for MLX, which lowbit cannot run. {_FORMAT_HINT}."
        )
    if not method and ("load_in_4bit" in settings or "load_in_8bit" in settings):
        method = "bitsandbytes"
    if not method and "config_groups" in settings:
        method = "compressed-tensors"
    for name, implied_method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
        if name in names and method in ("", implied_method):
            settings = _merge_settings(settings, read_json(name))
            method = settings.get("quant_method", str, implied_method).lower()
    return method, settings


def _find_settings_section(config: Config) -> Config:
    for parent in (config, config.section("text_config")):
        for key in ("quantization_config", "compression_config"):
            if key in parent:
                return parent.section(key)
    return config.section("quantization_config")


def _merge_settings(settings: Config, separate: Config) -> Config:
    """Merge a separate settings file, which may be the only source, or may have keys that transformers dropped."""
    declared = {key: value for key, value in settings.values.items() if value is not None}
    key = "checkpoint_format"  # no shape would show this disagreement
    if key in declared and key in separate and declared[key] != separate.values[key]:
        problem = f"contradicts {separate.origin} on the version of the zero points. Fix one of them"
        raise settings.error(key, problem)
    return Config(settings.origin if declared else separate.origin, {**separate.values, **declared})


def _find_description_file(config: Config, names: Collection[str]) -> str | None:
    """Return the name of msModelSlim's description file, if there is one."""
    if "quant_model_description.json" in names:
        return "quant_model_description.json"
    found = sorted(name for name in names if fnmatchcase(name, "quant_model_description_*.json"))
    if len(found) > 1:
        raise LowbitError(
            f"{config.origin} is accompanied by both {' and '.join(found)}. Keep only the one for these weights."
        )
    return found[0] if found else None
