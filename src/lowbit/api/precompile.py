"""Filling the cache of CPU kernels, so that later starts compile nothing."""

import logging
from contextlib import closing
from dataclasses import replace

from lowbit.api.loader import Model, create_media_reader, load_tokenizer, open_draft, open_model
from lowbit.api.ranks import get_parallel_config
from lowbit.api.settings import PathLike, Settings
from lowbit.api.speculative import DraftConfig, read_speculation
from lowbit.backends.cpu.compiler.object_cache import require_writable_cache
from lowbit.backends.cpu.isa import Isa
from lowbit.backends.cpu.precompile import LIMITS, create_compile_only_backend, precompile_common_kernels
from lowbit.core.errors import LowbitError

logger = logging.getLogger("lowbit")


def precompile(name: PathLike | None, settings: Settings, isas: list[Isa]) -> None:
    """Compile the kernels of the model `name`, or those of the common checkpoints if it is None."""
    if settings.device not in ("auto", "cpu") or settings.backend not in (None, "cpu"):
        raise LowbitError("Only the CPU back end's kernels are compiled ahead. Leave out --device and --backend.")
    if get_parallel_config(settings).num_ranks > 1:
        logger.warning("Compiling for one process. A rank compiles any other kernel that it needs when it starts.")
    for isa in isas:
        logger.info("Instruction set %s", isa.name)
        if name is None:
            precompile_common_kernels(isa, settings.get_precision(weight_only=True))
        else:
            _precompile_models(name, replace(settings, device="cpu"), isa)
        require_writable_cache()


def _precompile_models(name: PathLike, settings: Settings, isa: Isa) -> None:
    speculation = read_speculation(settings.speculative_config) if settings.speculative_config else None
    model = open_model(name, settings)
    _precompile_model(model, isa, with_encoder=True)
    if isinstance(speculation, DraftConfig):
        _precompile_model(open_draft(speculation, model, load_tokenizer(model)), isa, with_encoder=False)


def _precompile_model(model: Model, isa: Isa, *, with_encoder: bool) -> None:
    with closing(create_compile_only_backend(isa, model.precision)) as backend:
        backend.load_graph(model.graph).allocate_cache(LIMITS)
        if with_encoder and model.encoder_graph and (media := create_media_reader(model)):
            encoder = backend.load_encoder(model.encoder_graph)
            list(media.vision.encode(encoder, media.make_largest_item(1)))  # an encoder is recorded only when it runs
