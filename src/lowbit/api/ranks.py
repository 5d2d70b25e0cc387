"""This process as one of a model's ranks, from starting the workers to teardown."""

from __future__ import annotations

import ctypes
import logging
import os
import time
from contextlib import ExitStack
from dataclasses import astuple, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lowbit.api.settings import Settings
from lowbit.backends import get_instruction_set, require_torch
from lowbit.core.batch import BatchLimits
from lowbit.core.errors import LowbitError
from lowbit.core.version import __version__
from lowbit.graph.backend import Communicator, EncoderRunner, ModelRunner
from lowbit.graph.model_graph import ModelGraph
from lowbit.parallel.config import ParallelConfig
from lowbit.parallel.launch import RankInfo, WorkerProcesses, create_store_socket, find_rank_info, set_cpu_affinity
from lowbit.parallel.watchdog import RankError, Watchdog

if TYPE_CHECKING:
    from lowbit.parallel.communicator import ProcessGroups
    from lowbit.parallel.runner import DistributedRunner

logger = logging.getLogger("lowbit")

_TEARDOWN_TIMEOUT_SECONDS = 10
_SHARED_SETTINGS = (
    *("tensor_parallel_size", "pipeline_parallel_size", "enable_expert_parallel", "nnodes"),
    *("quantization", "device", "backend", "enforce_eager"),
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens"),
)


def get_parallel_config(settings: Settings) -> ParallelConfig:
    return ParallelConfig(
        settings.tensor_parallel_size, settings.pipeline_parallel_size, settings.enable_expert_parallel
    )


def get_rank_info(settings: Settings) -> RankInfo | None:
    """Return this process's rank, or None if the model runs in one process."""
    num_ranks = get_parallel_config(settings).num_ranks
    if num_ranks == 1:
        return None
    return find_rank_info(num_ranks, settings.nnodes, settings.node_rank, settings.master_addr, settings.master_port)


def _describe_machine(settings: Settings, model_fingerprint: Any) -> dict[str, Any]:
    """Return what must be equal on every machine, by its name in an error. Replicated values must have equal bits."""
    precision = settings.get_precision(weight_only=False)  # `weight_only` follows from the checkpoint
    return {name: getattr(settings, name) for name in _SHARED_SETTINGS} | {
        "dtype": [precision.reference, precision.bfloat16],
        "kv_cache_dtype": precision.int8_cache,
        "instruction set": get_instruction_set(settings.device, settings.backend),
        "lowbit version": __version__,
        "checkpoint or config": model_fingerprint,
    }


class Rank:
    """Starts this machine's workers. `connect`, and the loading after it, must run in `watchdog.run_task`."""

    def __init__(self, rank_info: RankInfo, model_directory: Path, settings: Settings) -> None:
        require_torch("tensor_parallel_size or pipeline_parallel_size above 1 needs PyTorch.")
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or each rank prints the symptoms of another's failure
        self._settings = settings
        self._config = get_parallel_config(settings)
        self._store_socket = create_store_socket(rank_info)
        if self._store_socket:
            rank_info = replace(rank_info, master_port=self._store_socket.getsockname()[1])
        self._info = rank_info
        job = {"model": model_directory, "settings": vars(settings)}
        self._workers = WorkerProcesses(rank_info, "lowbit.api.worker", job)
        self.watchdog = Watchdog(rank_info.rank, rank_info.num_ranks, self._workers.find_failure)
        self.resources = ExitStack()
        """Closes the back end."""
        self.runner: DistributedRunner | None = None
        self._groups: ProcessGroups | None = None
        self._pid = os.getpid()

    def connect(self, model_fingerprint: Any) -> Communicator | None:
        """Join the other ranks and select a device. Return the tensor ranks' communicator, if there are several."""
        from lowbit.parallel.communicator import ProcessGroups, select_accelerator

        device = self._settings.device
        self._groups = ProcessGroups(self._info, self._store_socket, self.watchdog)
        if mismatches := self._groups.find_mismatches(_describe_machine(self._settings, model_fingerprint)):
            hint = "Give all the same model, flags and version of lowbit."
            if "instruction set" in mismatches:
                hint += " Set LOWBIT_ISA on each to an instruction set that all have."
            raise LowbitError(f"The machines differ in {' and '.join(mismatches)}. {hint}")
        self._groups.wait_for_nodes()
        if device == "cpu":
            set_cpu_affinity(self._info)
        elif (num_devices := select_accelerator(device, self._info.local_rank)) < self._info.num_local_ranks:
            raise LowbitError(
                f"This machine has {num_devices} {device} devices for {self._info.num_local_ranks} ranks. "
                "Lower tensor_parallel_size or pipeline_parallel_size, or add machines with nnodes."
            )
        communicator = self._groups.connect_ranks(device, self._config.tensor_parallel_size)
        return communicator if self._config.tensor_parallel_size > 1 else None

    def create_runner(
        self, runner: ModelRunner, encoder: EncoderRunner | None, graph: ModelGraph, vocab_size: int
    ) -> DistributedRunner:
        """Return the runner of all ranks. The arguments are this rank's shard."""
        from lowbit.parallel.pipeline import PipelineStage
        from lowbit.parallel.runner import DistributedRunner

        assert self._groups
        if self._config.pipeline_parallel_size > 1:
            runner = PipelineStage(runner, graph, vocab_size, self._config, self._groups, self.watchdog)
        self.runner = DistributedRunner(runner, encoder, self._config, self._groups, self.watchdog)
        return self.runner

    def reduce_limits(self, limits: BatchLimits) -> BatchLimits:
        """Return the limits that all ranks can meet."""
        assert self._groups
        return BatchLimits(*map(self._groups.reduce_min, astuple(limits)))

    def get_failure(self) -> str | None:
        return self.watchdog.failure

    def close(self) -> None:
        """Free the weights, the shared memory and the sockets, even if the closed model stays referenced."""
        if os.getpid() != self._pid:
            # In a forked child, the groups' destructors would join absent threads and shut down the parent's store.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            return
        try:
            if self.watchdog.failure:
                if not self._info.is_single_node:
                    time.sleep(1)  # for the other machines to read the cause
            elif self._info.rank == 0 and self.runner and self.runner.is_ready and not self.watchdog.is_stepping:
                self.runner.stop_workers()
        except RankError:
            pass  # A rank has just died, which stops the others.
        finally:
            self._tear_down()

    def _tear_down(self) -> None:
        """Close the back end on the task thread, a daemon that owns the device and may block in native code."""
        is_clean = self.runner is not None and self.runner.is_stopped
        groups = self._groups

        def release_device() -> None:
            self.resources.close()  # first, because NCCL waits for the graphs that captured its collectives
            if is_clean and groups:
                groups.destroy_process_group()

        self.watchdog.stop(release_device)
        if is_clean and not self.watchdog.join(_TEARDOWN_TIMEOUT_SECONDS):  # The workers must live until this returns.
            logger.warning(
                "Rank %d did not release its device within %d s.", self._info.rank, _TEARDOWN_TIMEOUT_SECONDS
            )
        if groups:
            groups.unlink_shared_memory()
        self._workers.close(_TEARDOWN_TIMEOUT_SECONDS if is_clean else 0)
        if self.watchdog.join():  # Otherwise a thread may still use them.
            self.runner = None
            self._groups = None
