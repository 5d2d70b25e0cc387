"""Readers of config values. Their limits are far above any real model's, so an absurd value fails at no cost."""

from collections.abc import Sequence

from lowbit.core.config import Config
from lowbit.graph.specs import Activation

MAX_SIZE = 1 << 24
"""The limit of a vocabulary, hidden or intermediate size."""
MAX_COUNT = 1 << 14
"""The limit of a count of layers, heads or experts, and of a head's size."""
MAX_CONTEXT = 1 << 30

_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "gelu_new": Activation.GELU_TANH,
    "gelu": Activation.GELU,
}


def read_size(config: Config, key: str, limit: int, default: int | None = None) -> int:
    value = config.size(key, default)
    if value > limit:
        raise config.error(key, f"is {value!s:.30}, above the limit of {limit}. Check it against the model's own files")
    return value


def read_optional_size(config: Config, key: str, limit: int) -> int:
    """Return the size of a module that a model may lack, with 0 for null."""
    return read_size(config, key, limit) if config.get(key, int, 0) else 0


def read_rope_dim(config: Config, key: str, default: int | None = None) -> int:
    value = read_size(config, key, MAX_COUNT, default)
    if value % 2:
        raise config.error(key, f"must be even, since rope rotates pairs of values, not {value}")
    return value


def read_num_heads(config: Config, key: str, default: int, hidden_size: int) -> int:
    """Return a count of heads that divides `hidden_size`."""
    value = read_size(config, key, MAX_COUNT, default)
    if hidden_size % value or hidden_size // value > MAX_COUNT:
        raise config.error(
            key, f"is {value}, but must divide the hidden size of {hidden_size} into heads of at most {MAX_COUNT}"
        )
    return value


def read_token_id(config: Config, key: str, default: int, vocab_size: int) -> int:
    value = config.get(key, int, default)
    if not 0 <= value < vocab_size:
        raise config.error(key, f"is {value!s:.30}, which is not among the {vocab_size} tokens of the vocabulary")
    return value


def read_positive(config: Config, key: str, default: float | None = None) -> float:
    value = config.get(key, float, default)
    if not 1e-30 <= value <= 1e30:
        raise config.error(key, f"must be a positive number between 1e-30 and 1e30, not {value}")
    return value


def read_integers(config: Config, key: str, default: Sequence[int]) -> list[int]:
    values = config.get(key, list, list(default))
    if any(type(value) is not int for value in values):
        raise config.error(key, f"must be a list of integers, not {values!r:.60}")
    return values


def read_choice(config: Config, key: str, options: Sequence[str], default: str | None = None) -> str:
    value = config.get(key, str, default)
    if value not in options:
        raise config.error(key, f"is {value!r:.60}, which lowbit does not support. It supports {', '.join(options)}")
    return value


def read_activation(config: Config, key: str, *supported: Activation) -> Activation:
    """Return the activation that `key` names. The first of `supported` is the default."""
    names = [name for expected in supported for name, activation in _ACTIVATIONS.items() if activation is expected]
    return _ACTIVATIONS[read_choice(config, key, names, names[0])]


def find_key(config: Config, *aliases: str) -> str:
    """Return the first of a setting's `aliases` that `config` has, or else the last."""
    return next((key for key in aliases if key in config), aliases[-1])


def require_default(config: Config, key: str, default: object) -> None:
    """Refuse a setting that is not implemented, unless it has the value that leaves results unchanged."""
    if key in config and config.values[key] != default:
        raise config.error(key, "changes the results and is not implemented, so lowbit cannot run this model")
