"""Messages, micro-batches, and `DistributedRunner` over real connections with scripted runners."""

from contextlib import ExitStack
from dataclasses import asdict, fields, replace
from functools import partial
from threading import Thread
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lowbit.core.batch import Batch, EncoderBatch, InputRows, RowSampling, SamplingMetadata, Segments, StepOutput
from lowbit.parallel.communicator import ProcessGroups
from lowbit.parallel.config import ParallelConfig
from lowbit.parallel.launch import LOOPBACK, RankInfo, create_store_socket
from lowbit.parallel.messages import Forward, Sample, StartEncoder, decode_message, encode_message
from lowbit.parallel.micro_batches import split_batch
from lowbit.parallel.runner import DistributedRunner
from lowbit.parallel.watchdog import Watchdog
from tests.support.steps import make_batch, run_to_completion


def make_full_batch(lengths):
    """Return a batch with every field set. Sequence i has the token ids from 1000 * i, and block i."""
    chunks = [(np.arange(length) + 1000 * index, 7, [index]) for index, length in enumerate(lengths)]
    batch = make_batch(*chunks, logits_indices=np.cumsum(lengths) - 1)
    rows = np.arange(0, sum(lengths), 3, dtype=np.int32)
    inputs = {"image": InputRows(rows, np.float32(batch.input_ids[rows, None] + [0.5, 0.25]))}
    return replace(batch, rope_positions=np.tile(batch.input_ids, (3, 1)), inputs=inputs)


def test_message_preserves_every_field_of_batch():
    batch = replace(make_full_batch([3, 5]), logits_indices=np.zeros(0, np.int32))
    decoded = decode_message(encode_message(Forward(batch))).batch
    for field in fields(Batch):
        assert getattr(batch, field.name) is not None
        np.testing.assert_equal(getattr(decoded, field.name), getattr(batch, field.name))
    assert (decoded.block_tables.dtype, decoded.inputs["image"].values.dtype) == (np.int32, np.float32)


def test_message_preserves_sampling_metadata():
    metadata = SamplingMetadata([RowSampling(), RowSampling(1, 0.1, np.int64(5), 0.9, np.float64(1 / 3))], [1], 100)
    assert decode_message(encode_message(Sample(metadata))).metadata == metadata


def test_message_preserves_encoder_batch():
    patches = np.arange(12, dtype=np.float32).reshape(3, 4).T
    batch = EncoderBatch({"patches": patches}, {"frames": Segments(np.int32([0, 4]), patches + 1)}, np.int32([1, 2]))
    np.testing.assert_equal(asdict(decode_message(encode_message(StartEncoder(batch))).batch), asdict(batch))


@given(st.lists(st.integers(1, 200), min_size=1, max_size=5), st.integers(1, 4))
def test_split_batch_preserves_rows(lengths, num_stages):
    batch = make_full_batch(lengths)
    micro_batches = split_batch(decode_message(encode_message(Forward(batch))).batch, num_stages)
    assert len(micro_batches) >= min(num_stages, sum(lengths))
    assert np.array_equal(np.concatenate([micro.input_ids for micro in micro_batches]), batch.input_ids)
    logit_tokens = np.concatenate([micro.input_ids[micro.logits_indices] for micro in micro_batches])
    assert np.array_equal(logit_tokens, batch.input_ids[batch.logits_indices])
    num_image_rows = 0
    for micro in micro_batches:
        for by_sequence in (micro.block_tables[0, :, 0], micro.sequence_slots):
            assert np.array_equal(np.repeat(by_sequence, np.diff(micro.query_start_loc)), micro.input_ids // 1000)
        assert np.array_equal(micro.positions, micro.input_ids % 1000 + 7)
        assert np.array_equal(micro.rope_positions[2], micro.input_ids)
        for row_indices, values in micro.inputs.values():
            assert np.array_equal(values[:, 0], micro.input_ids[row_indices] + 0.5)
            num_image_rows += len(row_indices)
    assert num_image_rows == len(batch.inputs["image"].row_indices)


class RecordingRunner:
    block_bytes = 1
    state_bytes = 0

    def __init__(self, supports_overlap):
        self.supports_overlap = supports_overlap
        self.samples_on_device = supports_overlap
        self.calls = []

    def submit_forward(self, batch):
        self.calls.append(("forward", len(batch.input_ids)))

    def submit_sampling(self, metadata):
        self.calls.append(("sample", metadata))
        return lambda: self.calls.append("wait") or StepOutput([7], np.zeros((1, 8), np.float32))

    def run_encoder(self, batch):
        for layer_index in range(2):
            self.calls.append(("encode", layer_index))
            yield
        return batch.inputs["patches"] + 1


def run_two_ranks(drive, *, supports_overlap):
    """Call `drive` with rank 0's `DistributedRunner`. Return the calls that each rank's own runner received."""
    rank_info = RankInfo(0, 2, 2, LOOPBACK, 0)
    store_socket = create_store_socket(rank_info)
    rank_info = replace(rank_info, master_port=store_socket.getsockname()[1])
    local_runners = [RecordingRunner(supports_overlap) for _ in range(2)]

    def connect(rank, watchdog):
        groups = ProcessGroups(replace(rank_info, rank=rank), None if rank else store_socket, watchdog)
        groups.connect_ranks("cpu", 2)
        runner = local_runners[rank]
        return DistributedRunner(runner, runner.run_encoder, ParallelConfig(2), groups, watchdog)

    with ExitStack() as stack:
        watchdogs = [Watchdog(rank, 2, Mock(return_value=None)) for rank in range(2)]
        for watchdog in watchdogs:
            stack.callback(watchdog.stop)
        worker = Thread(target=lambda: connect(1, watchdogs[1]).serve_messages(), daemon=True)
        worker.start()
        runner = watchdogs[0].run_task(partial(connect, 0, watchdogs[0]))
        drive(runner)
        runner.stop_workers()
        worker.join(60)
        assert not worker.is_alive()
    return [runner.calls for runner in local_runners]


@pytest.mark.parametrize("num_tokens", [3, 3000])
def test_runner_overlaps_steps_and_samples_on_every_rank(num_tokens):
    metadata = SamplingMetadata([RowSampling(temperature=0.5, uniform=0.25)], host_rows=[0], num_token_ids=8)

    def drive(runner):
        assert runner.supports_overlap
        runner.submit_forward(make_full_batch([num_tokens]))
        pending_step = runner.submit_sampling(metadata)
        runner.submit_forward(make_full_batch([1]))
        assert pending_step().token_ids == [7]
        runner.submit_sampling(metadata)

    all_calls = run_two_ranks(drive, supports_overlap=True)
    for calls, expected in zip(all_calls, (metadata, metadata._replace(host_rows=[])), strict=True):
        assert calls == [("forward", num_tokens), ("sample", expected), ("forward", 1), "wait", ("sample", expected)]


def test_runner_samples_only_on_rank_zero_without_overlap():
    def drive(runner):
        runner.submit_forward(make_full_batch([2]))
        assert runner.submit_sampling(SamplingMetadata())().token_ids == [7]

    leader_calls, worker_calls = run_two_ranks(drive, supports_overlap=False)
    assert leader_calls == [("forward", 2), ("sample", SamplingMetadata()), "wait"]
    assert worker_calls == [("forward", 2)]


def test_runner_keeps_encoders_in_lockstep_after_cancellation():
    batch = EncoderBatch({"patches": np.zeros((1, 2), np.float32)}, {})

    def drive(runner):
        canceled = runner.run_encoder(batch)
        next(canceled)
        canceled.close()
        encoding = runner.run_encoder(batch)
        next(encoding)
        runner.submit_forward(make_full_batch([1]))
        assert run_to_completion(encoding).tolist() == [[1, 1]]

    expected = [("encode", 0), ("encode", 0), ("forward", 1), ("encode", 1)]
    assert run_two_ranks(drive, supports_overlap=False) == [expected, expected]
