"""What all language models have in common: an embedding, a stack of layers, a final norm and a head."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from lowbit.core.batch import IMAGE_EMBEDDINGS
from lowbit.core.config import Config
from lowbit.core.weight import WeightRef, WeightRole
from lowbit.graph.builder import GraphBuilder
from lowbit.graph.model_graph import LOGITS, ModelGraph
from lowbit.graph.ops import Embedding, GatherRows, Linear, MergeRows, Value
from lowbit.graph.specs import Parallelism
from lowbit.models.config import MAX_COUNT, MAX_SIZE, read_positive, read_size, require_default
from lowbit.models.vision import VisionEncoder

# Other engines apply these keys to any family. Each has the value that leaves results unchanged.
_EXTENSION_KEYS: Mapping[str, object] = {
    "is_causal": True,
    "logit_scale": 1,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "attention_chunk_size": None,
    "dual_chunk_attention_config": None,
    "llama_4_scaling": None,
    "per_layer_config": {},
}


class DecoderConfig:
    """A language model's validated settings. A subclass reads all of its keys in `__init__`, and sets `max_context`."""

    root_names: ClassVar[Sequence[str]] = ("model",)
    """The modules that may contain the embedding and the layers."""
    head_names: ClassVar[Sequence[str]] = ("lm_head",)
    final_norm_name: ClassVar[str] = "norm"
    norm_eps_key: ClassVar[str] = "rms_norm_eps"
    implemented_extensions: ClassVar[Collection[str]] = ()
    """The keys of `_EXTENSION_KEYS` that this family reads. It refuses the others."""

    max_context: int
    vision: VisionEncoder | None = None

    def __init__(self, config: Config) -> None:
        for key, default in _EXTENSION_KEYS.items():
            if key not in self.implemented_extensions:
                require_default(config, key, default)
        self.vocab_size = read_size(config, "vocab_size", MAX_SIZE)
        self.hidden_size = read_size(config, "hidden_size", MAX_SIZE)
        self.num_layers = read_size(config, "num_hidden_layers", MAX_COUNT)
        self.norm_eps = read_positive(config, self.norm_eps_key)
        self.tie_word_embeddings = config.get("tie_word_embeddings", bool, False)


@dataclass(frozen=True)
class ModelFamily[C: DecoderConfig]:
    """An architecture's registration. The registry finds it in the `FAMILIES` of any module of this package."""

    architecture: str
    model_type: str
    config_class: Callable[[Config], C]
    build_model: Callable[[GraphBuilder, C], ModelGraph]
    defaults: Mapping[str, Any]
    """The values of absent keys, as in transformers."""
    has_text_config: bool = False
    """The language model's settings may be under `text_config`."""
    inherits_top_level: bool = True
    """A key that `text_config` lacks is taken from the top level, before `defaults`."""
    read_vision: Callable[[Config, C], VisionEncoder] | None = None


def build_decoder[C: DecoderConfig](
    model: GraphBuilder,
    config: C,
    build_layer: Callable[[GraphBuilder, C, Value], Value],
    *,
    embedding_scale: float = 1.0,
    norm_offset: float = 0.0,
    logit_scale: float = 1.0,
) -> ModelGraph:
    """Return the graph from token ids to logits. `build_layer` maps a layer's input residual to its output."""
    stored_roots = (name for name in config.root_names if model.has_tensor(f"{name}.layers"))
    root = model.get_scope(next(stored_roots, config.root_names[0]))
    head, table = _open_vocabulary(model, root, config)

    x: Value = Embedding(table, embedding_scale)
    if config.vision:
        x = MergeRows(x, IMAGE_EMBEDDINGS)
    layers = [root.get_scope(f"layers.{index}", layer_index=index) for index in range(config.num_layers)]
    for layer in layers:
        x = build_layer(layer, config, x)
    x = GatherRows(x, layer_index=config.num_layers)
    x = root.apply_rms_norm(config.final_norm_name, x, eps=config.norm_eps, offset=norm_offset)
    logits = Linear(x, head, Parallelism.COLUMN) * logit_scale
    return ModelGraph({LOGITS: logits}, [layer.path for layer in layers])


def _open_vocabulary(model: GraphBuilder, root: GraphBuilder, config: DecoderConfig) -> tuple[WeightRef, WeightRef]:
    """Return the head and the embedding. A tied matrix is opened in the role under which it is stored."""
    shape = (config.vocab_size, config.hidden_size)
    head_name = model.find_stored_name(*config.head_names)
    table_name = root.get_full_name("embed_tokens")
    # As in transformers, tying only replaces a matrix that is not stored. A stored head may differ from the embedding.
    if config.tie_word_embeddings and not model.has_tensor(head_name):
        table = model.open_weight(table_name, *shape, role=WeightRole.EMBEDDING)
        return replace(table, role=WeightRole.HEAD), table
    head = model.open_weight(head_name, *shape, role=WeightRole.HEAD)
    if config.tie_word_embeddings and not model.has_tensor(table_name):
        return head, replace(head, role=WeightRole.EMBEDDING)
    return head, model.open_weight(table_name, *shape, role=WeightRole.EMBEDDING)
