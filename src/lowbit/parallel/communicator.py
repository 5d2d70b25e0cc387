"""The ranks' connections, on torch.distributed: gloo for host arrays, and NCCL or HCCL for device tensors."""

import contextlib
import itertools
import json
import logging
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import numpy as np
import torch
from torch import distributed
from torch.distributed import PrefixStore, ProcessGroupGloo, TCPStore  # type: ignore[attr-defined]

from lowbit.core.arrays import Array
from lowbit.core.errors import LowbitError
from lowbit.graph.backend import Communicator
from lowbit.parallel import shared_memory
from lowbit.parallel.launch import RankInfo, get_local_address
from lowbit.parallel.watchdog import DisconnectedError, Watchdog

logger = logging.getLogger("lowbit")

_JOIN_TIMEOUT = timedelta(minutes=30)
_FIRST_WARNING_SECONDS = 5
_WARNING_INTERVAL_SECONDS = 60
_NO_TIMEOUT = timedelta(days=365)  # Ranks may load or idle for any time. The watchdog detects a hang.
# A device's collective waits this long for a rank that has left the step, as after running out of memory.
_COLLECTIVE_TIMEOUT = timedelta(minutes=5)
_COLLECTIVE_LIBRARIES = {"cuda": "nccl", "npu": "hccl"}
_FRAME_BYTES = 4096  # A message's first transfer has this size, and holds the entire message in most steps.
_LENGTH_BYTES = 8
_model_ids = itertools.count()  # torchrun's store outlives a model


class ProcessGroups:
    """A store for start-up, a gloo group of all ranks for messages, and the collectives of this rank's stage."""

    def __init__(self, rank_info: RankInfo, store_socket: socket.socket | None, watchdog: Watchdog) -> None:
        self.rank = rank_info.rank
        self._rank_info = rank_info
        self._watchdog = watchdog
        self._has_device_group = False
        self._named_memory = contextlib.ExitStack()
        self._pending_sends: list[tuple[Any, Array]] = []
        self._reduction_ids = itertools.count()
        prefix = "lowbit"
        if rank_info.is_launched and "TORCHELASTIC_RUN_ID" in os.environ:
            prefix += f"/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_model_ids)}"
        address, port = rank_info.master_address, rank_info.master_port
        if rank_info.local_rank == 0 and rank_info.rank:
            logger.info("Joining node 0 at %s port %d", address, port)
        store = TCPStore(
            address,
            port,
            is_master=store_socket is not None,
            timeout=_JOIN_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=store_socket.detach() if store_socket else None,
        )
        self._store = PrefixStore(prefix, store)
        watchdog.start_heartbeats(PrefixStore(prefix, TCPStore(address, port, timeout=_JOIN_TIMEOUT)))

    def wait_for_nodes(self) -> None:
        """Wait until every rank has joined, and log the nodes that have not."""
        rank_info = self._rank_info
        endpoint = f"{rank_info.master_address} port {rank_info.master_port}"
        start_time = time.monotonic()
        next_warning_seconds = _FIRST_WARNING_SECONDS
        with self._wait_for_peers():
            self._store.set(f"joined/{self.rank}", "")
            while absent_nodes := ", ".join(map(str, self._list_absent_nodes())):
                self._watchdog.raise_if_stopped()
                elapsed_seconds = time.monotonic() - start_time
                if elapsed_seconds > _JOIN_TIMEOUT.total_seconds():
                    raise LowbitError(
                        f"Node {absent_nodes} did not join at {endpoint} within {elapsed_seconds / 60:.0f} minutes. "
                        "Start the same command on every machine, each with its own node_rank."
                    )
                if (
                    elapsed_seconds > next_warning_seconds
                    and rank_info.local_rank == 0
                    and not rank_info.is_single_node
                ):
                    logger.warning("Waiting for node %s to join at %s", absent_nodes, endpoint)
                    next_warning_seconds += _WARNING_INTERVAL_SECONDS
                time.sleep(0.02)

    def _list_absent_nodes(self) -> list[int]:
        absent_ranks = [rank for rank in range(self._rank_info.num_ranks) if not self._store.check([f"joined/{rank}"])]
        return sorted({rank // self._rank_info.num_local_ranks for rank in absent_ranks})

    def gather_values(self, key: str, value: Any) -> list[Any]:
        """Return every rank's `value`, sent as JSON, with no timeout. Each `key` may be used once."""
        with self._wait_for_peers():
            self._store.set(f"{key}/{self.rank}", json.dumps(value))
            keys = [f"{key}/{rank}" for rank in range(self._rank_info.num_ranks)]
            self._store.wait(keys, _NO_TIMEOUT)
            return [json.loads(text) for text in self._store.multi_get(keys)]

    def wait_for_ranks(self, key: str) -> None:
        """Wait at a barrier, with no timeout. Each `key` may be used once."""
        self.gather_values(key, True)

    def reduce_min(self, value: int) -> int:
        """Return the smallest of all ranks' values."""
        return int(min(self.gather_values(f"min {next(self._reduction_ids)}", value)))

    def find_mismatches(self, values: dict[str, Any]) -> list[str]:
        """Return the keys whose values differ from rank 0's. Wait for no other rank, since the count may differ too."""
        with self._wait_for_peers():
            if self.rank == 0:
                self._store.set("settings", json.dumps(values))
            self._store.wait(["settings"], _NO_TIMEOUT)
            expected = json.loads(self._store.get("settings"))
        return [name for name, value in json.loads(json.dumps(values)).items() if expected.get(name) != value]

    def connect_ranks(self, device: str, tensor_parallel_size: int) -> Communicator:
        """Create all groups, so that their memory is in use before the cache is sized. Return this stage's."""
        self._world_group = self._create_gloo_group("world", self.rank, self._rank_info.num_ranks)
        stage, tensor_rank = divmod(self.rank, tensor_parallel_size)
        if device in _COLLECTIVE_LIBRARIES:
            self._create_device_group(f"stage {stage}", tensor_rank, tensor_parallel_size, device)
            return DeviceCommunicator()
        if shared_memory.IS_SUPPORTED and self._rank_info.num_local_ranks % tensor_parallel_size == 0:
            memory = self._share_memory(self.rank - tensor_rank, tensor_parallel_size)
            raise_if_stopped = self._watchdog.raise_if_stopped
            buffer = shared_memory.SharedBuffer(memory, tensor_rank, tensor_parallel_size, raise_if_stopped)
            return HostCommunicator(buffer.gather_rows, self._watchdog)
        group = self._create_gloo_group(f"stage {stage}", tensor_rank, tensor_parallel_size)

        def gather_rows(x: Array, num_columns: int) -> Array:
            padded = np.zeros((len(x), num_columns), np.float32)
            padded[:, : x.shape[1]] = x
            shards = np.empty((tensor_parallel_size, *padded.shape), np.float32)
            with self._wait_for_peers():
                group.allgather([list(torch.from_numpy(shards))], [torch.from_numpy(padded)]).wait()
            return shards

        return HostCommunicator(gather_rows, self._watchdog)

    def _create_device_group(self, name: str, rank: int, num_ranks: int, device: str) -> None:
        library = _COLLECTIVE_LIBRARIES[device]
        if self._rank_info.is_single_node:
            os.environ.setdefault(f"{library.upper()}_SOCKET_IFNAME", "lo")
        store = PrefixStore(name, self._store)
        distributed.init_process_group(
            library, store=store, rank=rank, world_size=num_ranks, timeout=_COLLECTIVE_TIMEOUT
        )
        self._has_device_group = True
        distributed.all_reduce(torch.zeros(1, device=device))
        distributed.all_gather_into_tensor(torch.zeros(num_ranks, device=device), torch.zeros(1, device=device))

    def _create_gloo_group(self, name: str, rank: int, num_ranks: int) -> Any:
        gloo: Any = ProcessGroupGloo
        if not self._rank_info.is_single_node and (interface := os.environ.get("GLOO_SOCKET_IFNAME")):
            device = gloo.create_device(interface=interface)
        else:
            device = gloo.create_device(hostname=get_local_address(self._rank_info))
        options = gloo._Options()
        options._devices = [device]
        options._timeout = _NO_TIMEOUT
        return gloo(PrefixStore(name, self._store), rank, num_ranks, options)

    def _share_memory(self, first_rank: int, num_ranks: int) -> SharedMemory:
        """Return the segment of a stage's ranks. It has a name only until all have attached."""
        self.wait_for_ranks("connected")
        memory = None
        if self.rank == first_rank:
            memory = shared_memory.create_shared_memory(num_ranks)
            self._named_memory.callback(memory.unlink)
        with self._named_memory:
            name = self.gather_values("shared memory", memory.name if memory else None)[first_rank]
            memory = memory or shared_memory.attach_shared_memory(name)
            self.wait_for_ranks("attached")
        return memory

    def unlink_shared_memory(self) -> None:
        """Remove the segment's name after a failure in `connect_ranks`, whose thread may block indefinitely."""
        self._named_memory.close()

    def destroy_process_group(self) -> None:
        """Destroy the device group. NCCL blocks until every rank has called this and freed its CUDA graphs."""
        if self._has_device_group:
            distributed.destroy_process_group()

    def send_array(self, array: Array, rank: int) -> None:
        """Start sending `array`, which must not change until `wait_for_sends` returns."""
        if array.size:
            with self._wait_for_peers():
                self._pending_sends.append((self._world_group.send([torch.from_numpy(array)], rank, 0), array))

    def wait_for_sends(self) -> None:
        with self._wait_for_peers():
            while self._pending_sends:
                work, _array = self._pending_sends.pop()
                work.wait()

    def receive_array(self, out: Array, rank: int) -> None:
        if out.size:
            with self._wait_for_peers():
                self._world_group.recv([torch.from_numpy(out)], rank, 0).wait()

    def send_message(self, message: bytes, ranks: Sequence[int]) -> None:
        """Start sending `message` from rank 0, after its length."""
        packet = bytearray(len(message).to_bytes(_LENGTH_BYTES))
        packet += message.ljust(_FRAME_BYTES - _LENGTH_BYTES, b"\0")
        array = np.frombuffer(packet, np.uint8)
        for rank in ranks:
            self.send_array(array[:_FRAME_BYTES], rank)
            self.send_array(array[_FRAME_BYTES:], rank)

    def receive_message(self) -> memoryview:
        frame = np.empty(_FRAME_BYTES, np.uint8)
        self.receive_array(frame, 0)
        end = _LENGTH_BYTES + int.from_bytes(frame[:_LENGTH_BYTES].tobytes())
        packet = np.empty(max(end, _FRAME_BYTES), np.uint8)
        packet[:_FRAME_BYTES] = frame
        self.receive_array(packet[_FRAME_BYTES:], 0)
        return packet.data[_LENGTH_BYTES:end]

    @contextlib.contextmanager
    def _wait_for_peers(self) -> Iterator[None]:
        self._watchdog.is_waiting = True
        try:
            yield
        except RuntimeError as error:
            raise DisconnectedError(str(error)) from error
        finally:
            self._watchdog.is_waiting = False


def select_accelerator(device: str, index: int) -> int:
    """Make accelerator `index` this thread's device, if it exists. Return the count of accelerators."""
    if device == "npu":
        import torch_npu  # noqa: F401
    module = getattr(torch, device)
    num_devices = int(module.device_count())
    if index < num_devices:
        module.set_device(index)
    return num_devices


class HostCommunicator:
    """Collectives on host arrays. Sums are in rank order, so all ranks get the same bits in any batch."""

    def __init__(self, gather_rows: Callable[[Array, int], Array], watchdog: Watchdog) -> None:
        self._gather_rows = gather_rows
        self._watchdog = watchdog

    def all_reduce(self, x: Any, out: Any) -> None:
        def add_shards(shards: Array, rows: Array) -> None:
            np.add(shards[0], shards[1], out=rows)
            for shard in shards[2:]:
                rows += shard

        self._run_collective(x, out, x.shape[1], add_shards)

    def all_gather(self, spans: Sequence[range], x: Any, out: Any) -> None:
        self._run_collective(x, out, max(map(len, spans)), lambda shards, rows: _concat_shards(shards, spans, rows))

    def _run_collective(self, x: Any, out: Any, num_columns: int, combine: Callable[[Array, Array], None]) -> None:
        """Report any error to the watchdog, since a kernel cannot propagate it. Later collectives then do nothing."""
        self._watchdog.is_waiting = True
        try:
            x, out = np.asarray(x), np.asarray(out)
            max_rows = shared_memory.SLOT_VALUES // num_columns
            for start in range(0, len(x), max_rows):
                self._watchdog.raise_if_stopped()
                rows = slice(start, start + max_rows)
                combine(self._gather_rows(x[rows], num_columns), out[rows])
        except Exception as error:
            self._watchdog.report_error(error)
        self._watchdog.is_waiting = False


class DeviceCommunicator:
    """Collectives on the default process group, which has the ranks of one stage."""

    def all_reduce(self, x: torch.Tensor, out: torch.Tensor) -> None:
        distributed.all_reduce(out.copy_(x))

    def all_gather(self, spans: Sequence[range], x: torch.Tensor, out: torch.Tensor) -> None:
        padded = torch.nn.functional.pad(x, (0, max(map(len, spans)) - x.shape[1])).contiguous()
        shards = padded.new_empty(len(spans) * len(padded), padded.shape[1])
        distributed.all_gather_into_tensor(shards, padded)
        _concat_shards(shards.chunk(len(spans)), spans, out)


def _concat_shards(padded_shards: Any, spans: Sequence[range], out: Any) -> None:
    for shard, span in zip(padded_shards, spans, strict=True):
        out[:, span.start : span.stop] = shard[:, : len(span)]
