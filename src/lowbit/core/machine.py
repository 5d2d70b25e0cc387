"""The cores and memory that this process may use. Every call that only some systems have is here."""

import contextlib
import ctypes
import mmap
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import psutil

from lowbit.core.arrays import Array, ceil_div, round_up
from lowbit.core.errors import LowbitError

HUGE_PAGE = 2 << 20
CPU_DIRECTORY = "sys/devices/system/cpu"
# For cgroups v2 and v1: the limit's file, the usage's file, and the keys of page cache that can be reclaimed.
_CGROUP_V2 = ("memory.max", "memory.current", ("active_file", "inactive_file"))
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))


def count_usable_cores(root: Path = Path("/")) -> int:
    """Return the count of physical cores, within the process's affinity and the CPU quotas of its cgroups."""
    return max(1, min([_count_physical_cores(root), *_read_cpu_quotas(root)]))


def group_cpus_by_core(cpus: Iterable[int], cpu_directory: Path) -> list[set[int]]:
    """Return the logical `cpus` of each physical core, in the order of their NUMA nodes. Linux only."""
    cores: dict[tuple[int, ...], set[int]] = {}
    for cpu in cpus:
        directory = cpu_directory / f"cpu{cpu}"
        node = min((int(path.name[4:]) for path in directory.glob("node[0-9]*")), default=0)
        # Unlike core_id, which repeats across dies and Arm clusters, the first sibling identifies a core.
        siblings = (directory / "topology/thread_siblings_list").read_text()
        first_sibling = int(re.split("[,-]", siblings)[0])
        cores.setdefault((node, first_sibling), set()).add(cpu)
    return [cores[key] for key in sorted(cores)]


def _count_physical_cores(root: Path) -> int:
    num_cpus = psutil.cpu_count() or 1
    if sys.platform == "linux" and hasattr(os, "sched_getaffinity"):
        cpus = os.sched_getaffinity(0)
        with contextlib.suppress(OSError, ValueError):  # a sandbox may hide the topology
            return len(group_cpus_by_core(cpus, root / CPU_DIRECTORY))
        num_cpus = len(cpus)
    elif sys.platform == "win32":
        num_cpus = len(psutil.Process().cpu_affinity())
    return min(num_cpus, psutil.cpu_count(logical=False) or num_cpus)


def _read_cpu_quotas(root: Path) -> Iterator[int]:
    """Yield the quota of each cgroup in cores, rounded up."""
    for directory, is_v1 in _find_cgroup_directories(root, "cpu"):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_v1 else ("cpu.max",)
        with contextlib.suppress(OSError, ValueError):  # a level that is hidden, or whose quota is "max"
            quota, period = (int(field) for name in names for field in (directory / name).read_text().split())
            if quota > 0:
                yield ceil_div(quota, period)


def get_available_memory(root: Path = Path("/")) -> int:
    """Return the bytes that can still be allocated without swapping or exceeding a cgroup's limit."""
    return max(0, min([psutil.virtual_memory().available, *_read_cgroup_headroom(root)]))


def _read_cgroup_headroom(root: Path) -> Iterator[int]:
    for directory, is_v1 in _find_cgroup_directories(root, "memory"):
        limit_file, usage_file, reclaimable = _CGROUP_V1 if is_v1 else _CGROUP_V2
        with contextlib.suppress(OSError, ValueError):  # a level that is hidden, or whose limit is "max"
            limit, usage = (int((directory / name).read_text()) for name in (limit_file, usage_file))
            stat = directory / "memory.stat"  # some sandboxes have a limit and no statistics
            stats = dict(row.split() for row in stat.read_text().splitlines()) if stat.exists() else {}
            yield limit - usage + sum(int(stats.get(key, 0)) for key in reclaimable)


def _find_cgroup_directories(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """Yield the directories of this process's cgroup and its ancestors, each with whether it is cgroups v1."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        is_v1 = bool(controllers)
        if is_v1 and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if is_v1 else "")  # v1 links each controller to a joint mount
        leaf = Path(group.lstrip("/"))
        for level in (leaf, *leaf.parents):
            yield mount / level, is_v1


def reserve_memory(size: int, *, huge_pages: bool = True) -> Array:
    """Return `size` page-aligned zero bytes, which take memory only once they are touched."""
    length = round_up(size + 1, HUGE_PAGE)
    try:
        if sys.platform != "win32" and hasattr(mmap, "MAP_PRIVATE"):
            memory = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)
        else:
            memory = mmap.mmap(-1, length)
    except (OSError, OverflowError) as error:
        raise LowbitError(
            f"Cannot reserve {size / 1e9:.1f} GB of memory. "
            "Free some, or lower max_model_len or max_num_batched_tokens."
        ) from error
    if huge_pages:
        _advise(memory, "MADV_HUGEPAGE", 0, length)
    return np.frombuffer(memory, np.uint8, size)


def drop_pages(memory: mmap.mmap, start: int, length: int) -> None:
    """Evict a range of a mapped file from resident memory. It is read again if it is touched."""
    page_offset = start % mmap.PAGESIZE
    _advise(memory, "MADV_DONTNEED", start - page_offset, length + page_offset)


def _advise(memory: mmap.mmap, advice: str, start: int, length: int) -> None:
    if sys.platform != "win32" and hasattr(mmap, advice):
        with contextlib.suppress(OSError):  # a kernel may be built without it
            memory.madvise(getattr(mmap, advice), start, length)


def get_wait_functions() -> tuple[int, int, int]:
    """Return the addresses of the C functions that yield the core and that sleep, and the latter's argument."""
    if sys.platform == "win32":
        yield_function = ctypes.windll.kernel32.SwitchToThread
        sleep_function = ctypes.windll.kernel32.Sleep
        argument = 0
    else:
        yield_function = ctypes.CDLL(None).sched_yield
        sleep_function = ctypes.CDLL(None).usleep
        argument = 1
    return (
        ctypes.cast(yield_function, ctypes.c_void_p).value or 0,
        ctypes.cast(sleep_function, ctypes.c_void_p).value or 0,
        argument,
    )
