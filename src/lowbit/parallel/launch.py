"""This process's rank, its CPU affinity, and the worker processes that it starts."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from lowbit.core.errors import LowbitError
from lowbit.core.machine import CPU_DIRECTORY, group_cpus_by_core
from lowbit.graph.partition import partition_range

LOOPBACK = "127.0.0.1"
# Ctrl-C and SIGTERM may reach the whole process group, and the parent needs its workers to drain its requests.
_IGNORE_SIGNALS = "from signal import *; signal(SIGINT, SIG_IGN); signal(SIGTERM, SIG_IGN)"


@dataclass(frozen=True)
class RankInfo:
    rank: int
    num_ranks: int
    num_local_ranks: int
    """The count of ranks on each machine, which are numbered consecutively."""
    master_address: str
    master_port: int
    is_launched: bool = False
    """Whether another process starts all of this machine's ranks."""

    @property
    def local_rank(self) -> int:
        return self.rank % self.num_local_ranks

    @property
    def is_single_node(self) -> bool:
        return self.num_local_ranks == self.num_ranks


def get_torchrun_rank() -> int | None:
    return int(os.environ["RANK"]) if "TORCHELASTIC_RUN_ID" in os.environ else None


def find_rank_info(num_ranks: int, num_nodes: int, node_rank: int, address: str | None, port: int) -> RankInfo:
    """Return this process's rank, from torchrun's environment if it has one, and otherwise from the arguments."""
    if (rank := get_torchrun_rank()) is not None:
        return _read_torchrun_environment(rank, num_ranks)
    if num_nodes == 1:
        return RankInfo(0, num_ranks, num_ranks, LOOPBACK, 0)
    assert address
    num_local_ranks = num_ranks // num_nodes
    return RankInfo(node_rank * num_local_ranks, num_ranks, num_local_ranks, address, port)


def _read_torchrun_environment(rank: int, num_ranks: int) -> RankInfo:
    world_size = int(os.environ["WORLD_SIZE"])
    num_local_ranks = int(os.environ["LOCAL_WORLD_SIZE"])
    if (
        world_size != num_ranks
        or num_ranks % num_local_ranks
        or rank % num_local_ranks != int(os.environ["LOCAL_RANK"])
    ):
        raise LowbitError(
            f"torchrun started {world_size} processes, {num_local_ranks} of them here, but tensor_parallel_size times "
            f"pipeline_parallel_size is {num_ranks}. Start {num_ranks}, with the same number on each machine."
        )
    port = int(os.environ["MASTER_PORT"])
    return RankInfo(rank, num_ranks, num_local_ranks, os.environ["MASTER_ADDR"], port, is_launched=True)


def create_store_socket(rank_info: RankInfo) -> socket.socket | None:
    """Bind the socket of rank 0's store, since PyTorch would listen on every address. Return None on other ranks."""
    if rank_info.rank or (rank_info.is_launched and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"):
        return None
    try:
        family, socket_address = _resolve_master(rank_info, socket.SOCK_STREAM)
        return socket.create_server(socket_address[:2], family=family)
    except OSError as error:
        raise LowbitError(
            f"Rank 0 cannot listen on {rank_info.master_address} port {rank_info.master_port}: {error.strerror}. "
            "master_addr must be an address of the machine with node_rank 0, and master_port a free port."
        ) from error


def get_local_address(rank_info: RankInfo) -> str:
    """Return this machine's address on the route to rank 0. No packet is sent."""
    if rank_info.is_single_node:
        return LOOPBACK
    family, socket_address = _resolve_master(rank_info, socket.SOCK_DGRAM)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(socket_address)
        return str(probe.getsockname()[0])


def _resolve_master(rank_info: RankInfo, kind: socket.SocketKind) -> tuple[socket.AddressFamily, Any]:
    family, *_, socket_address = socket.getaddrinfo(rank_info.master_address, rank_info.master_port, type=kind)[0]
    return family, socket_address


class WorkerProcesses:
    """This machine's other ranks. Each exits when its standard input closes, so none outlives this process."""

    def __init__(self, rank_info: RankInfo, module: str, job: Mapping[str, Any]) -> None:
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        program = f"{_IGNORE_SIGNALS}; import sys; sys.path[:] = sys.argv[1:]; from {module} import main; main()"
        num_workers = 0 if rank_info.is_launched else rank_info.num_local_ranks - 1
        for rank in range(rank_info.rank + 1, rank_info.rank + 1 + num_workers):
            worker_info = replace(rank_info, rank=rank, is_launched=True)
            line = json.dumps({**job, "rank_info": asdict(worker_info)}, default=_convert_to_json)
            process = subprocess.Popen([sys.executable, "-c", program, *sys.path], stdin=subprocess.PIPE, bufsize=0)
            self._processes[rank] = process
            assert process.stdin
            process.stdin.write(line.encode() + b"\n")
        _all_workers.add(self)

    def find_failure(self) -> str | None:
        """Return a description of the first worker that has exited with an error, if one has."""
        for rank, process in self._processes.items():
            exit_code = process.poll() or 0
            if exit_code > 0:
                return f"Rank {rank} exited with status {exit_code}."
            if exit_code < 0:
                hint = " Memory may have run out." if exit_code == -9 else ""
                return f"Rank {rank} was killed by signal {-exit_code}.{hint}"
        return None

    def close(self, timeout: float) -> None:
        """Kill the workers that have not exited within `timeout` seconds."""
        deadline = time.monotonic() + timeout
        for process in self._processes.values():
            with process:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(max(deadline - time.monotonic(), 0))
                process.kill()

    def close_pipes(self) -> None:
        for process in self._processes.values():
            assert process.stdin
            process.stdin.close()


_all_workers: weakref.WeakSet[WorkerProcesses] = weakref.WeakSet()


def _close_inherited_pipes() -> None:
    """Close the workers' pipes in a forked child, which would otherwise keep them alive after their parent."""
    for workers in _all_workers:
        workers.close_pipes()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_inherited_pipes)


def _convert_to_json(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else os.fspath(value)


def set_cpu_affinity(rank_info: RankInfo) -> None:
    """Restrict this thread, and those that it starts, to the rank's cores. Memory then comes from their NUMA node."""
    if sys.platform == "linux" and hasattr(os, "sched_setaffinity"):
        with contextlib.suppress(OSError):  # A sandbox may hide the topology.
            if cpus := partition_cpus(os.sched_getaffinity(0), rank_info.num_local_ranks)[rank_info.local_rank]:
                os.sched_setaffinity(0, cpus)


def partition_cpus(allowed_cpus: set[int], num_ranks: int, root: Path = Path("/", CPU_DIRECTORY)) -> list[set[int]]:
    """Return each rank's CPUs, by physical core in NUMA node order. All sets are empty if there are too few cores."""
    cores = group_cpus_by_core(allowed_cpus, root)
    num_cores = len(cores) if len(cores) >= num_ranks else 0
    return [{cpu for index in span for cpu in cores[index]} for span in partition_range(num_cores, num_ranks)]
