"""The checks and the plans that come before a rank's first step."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from lowbit import LLM
from lowbit.analysis.inspect import inspect
from lowbit.backends.torch.memory_plan import MARGIN, plan_cache
from lowbit.cli import main
from lowbit.core.errors import LowbitError
from lowbit.parallel.config import ParallelConfig
from lowbit.parallel.launch import partition_cpus
from tests.cuda.targets import ScriptedAllocator
from tests.cuda.test_memory_plan import GB, ScriptedGraphs
from tests.models.test_fixtures import FIXTURES


def test_partition_cpus_assigns_physical_cores_of_one_numa_node(tmp_path):
    for cpu in range(8):  # Nodes alternate, and cpu + 4 is the same core as cpu.
        (tmp_path / f"cpu{cpu}/node{cpu % 2}").mkdir(parents=True)
        topology = tmp_path / f"cpu{cpu}/topology"
        topology.mkdir()
        (topology / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    assert partition_cpus(set(range(8)), 2, tmp_path) == [{0, 2, 4, 6}, {1, 3, 5, 7}]
    assert partition_cpus({0, 4}, 2, tmp_path) == [set(), set()]


def test_plan_cache_keeps_same_graphs_and_smallest_cache_on_unequal_ranks():
    barrier = threading.Barrier(2, timeout=30)
    values = [0, 0]

    def reduce_min(rank, value):
        values[rank] = value
        barrier.wait()
        minimum = min(values)
        barrier.wait()
        return minimum

    def plan_rank(rank):
        weight_bytes, communicator_bytes = (40, 60)[rank] * GB, rank * GB
        allocator = ScriptedAllocator(80 * GB, weight_bytes, communicator_bytes)
        graphs = ScriptedGraphs(allocator, GB)
        workloads = [partial(allocator.borrow, 4 * GB)]
        local_bytes = plan_cache(allocator, 1.0, 10 * GB, workloads, graphs, partial(reduce_min, rank))
        cache_bytes = reduce_min(rank, local_bytes)
        allocator.allocate(cache_bytes + 4 * GB)
        return graphs.count, cache_bytes

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(plan_rank, range(2))) == [(4, (80 - 61 - 4 - 4) * GB - MARGIN)] * 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel_size": 5}, "4 attention heads. Any size from 1 to 4"),
        ({"pipeline_parallel_size": 4}, "3 layers. Any size from 1 to 3"),
        ({"tensor_parallel_size": 3, "nnodes": 2}, "a multiple of 2"),
        ({"tensor_parallel_size": 2, "nnodes": 2}, "master_addr"),
        ({"node_rank": 1}, "node_rank"),
    ],
)
def test_llm_refuses_invalid_parallel_settings(settings, message):
    with pytest.raises(LowbitError, match=message):
        LLM(FIXTURES / "llama_awq_w4g128", **settings)


def test_inspect_reports_memory_of_each_rank(capsys):
    report = inspect(FIXTURES / "llama_awq_w4g128", parallel_config=ParallelConfig(2, 2))
    assert [(rank.first_block, rank.last_block) for rank in report.ranks] == [(0, 1), (0, 1), (2, 2), (2, 2)]
    assert sum(rank.cache_per_token for rank in report.ranks) == report.memory.cache_per_token
    assert sum(rank.weights for rank in report.ranks) == pytest.approx(report.file_bytes, rel=0.02)
    assert main(["inspect", str(FIXTURES / "qwen2_5_vl_ct_w8a8"), "-tp", "2", "--enable-expert-parallel"]) == 0
    assert "Rank 1 " in capsys.readouterr().out
