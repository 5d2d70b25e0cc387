"""Committing a step's output: tokens for its sequences, within a deadline that is shared fairly between clients."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from lowbit.core.batch import StepOutput
from lowbit.core.errors import LowbitError
from lowbit.engine.generation import Completion
from lowbit.engine.messages import Update
from lowbit.engine.scheduler import Chunk, Scheduler
from lowbit.engine.sequence import Client

_NOT_FINITE_MESSAGE = (
    "The model's logits are not finite. Try dtype='float32'; if the error remains, the checkpoint is damaged."
)


@dataclass(slots=True)
class _Commit:
    """The state of one call of `process_step`."""

    deadline: float
    is_late: bool = False
    served_clients: set[Client[Completion]] = field(default_factory=set)
    updates: list[Update] = field(default_factory=list)


class _DeferredRow(NamedTuple):
    step_index: int
    output: StepOutput
    """A copy of the row."""


class OutputProcessor:
    """A row is deferred if the deadline has passed or its grammar's mask is not ready.

    The token of a deferred row is computed again. A recurrent state does not allow that, so then the row is copied.
    """

    def __init__(self, scheduler: Scheduler[Completion], requests: dict[str, list[Completion]]) -> None:
        """`requests` has the sequences of each request id. Forks are appended to it."""
        self._scheduler, self._requests = scheduler, requests
        self._commit_tokens = scheduler.cache.commit_tokens
        self._deferred_rows: dict[Completion, _DeferredRow] = {}
        self.num_draft_tokens = self.num_accepted_tokens = 0

    def process_step(
        self, step_index: int, chunks: list[Chunk[Completion]], output: StepOutput, deadline: float
    ) -> list[Update]:
        """Commit the rows that were deferred before, and then `chunks`. `deadline` is by `time.perf_counter`.

        A sequence with a `finish_reason` is removed from the scheduler.
        """
        commit = _Commit(deadline)
        if self._deferred_rows:
            self._process_deferred(commit)
        self._process_chunks(step_index, chunks, output, commit)
        return commit.updates

    def process_deferred_rows(self, deadline: float) -> list[Update]:
        commit = _Commit(deadline)
        self._process_deferred(commit)
        return commit.updates

    def discard_row(self, completion: Completion) -> None:
        self._deferred_rows.pop(completion, None)

    def _process_deferred(self, commit: _Commit) -> None:
        for completion, (step_index, output) in list(self._deferred_rows.items()):
            length = len(completion.token_ids)
            self._process_chunks(step_index, [(completion, length - 1, length, 1)], output, commit)
            if completion.first_valid_step > step_index or completion.num_computed_tokens == length:
                del self._deferred_rows[completion]

    def _process_chunks(
        self, step_index: int, chunks: list[Chunk[Completion]], output: StepOutput, commit: _Commit
    ) -> None:
        end = 0
        for completion, _, stop, num_rows in chunks:
            rows = range(end, end + num_rows)
            end += num_rows
            if completion.first_valid_step > step_index:  # It was removed, preempted or rewound since.
                continue
            try:
                if not num_rows:
                    self._commit_tokens(completion, stop)
                elif completion.output_ids and completion.sampler.uses_runner_token and not completion.has_host_work:
                    self._process_decode(completion, rows, output, commit)
                else:
                    self._process_with_deadline(completion, stop, rows, output, commit)
            except LowbitError as error:
                self._fail_request(completion, str(error), commit)
            if completion.num_computed_tokens == stop or completion.first_valid_step > step_index:
                continue
            if not completion.state.model.has_state:
                self._scheduler.rewind_sequence(completion)
            elif completion not in self._deferred_rows:
                row = slice(end - 1, end)
                row_output = StepOutput(output.token_ids[row], output.logits[row].copy())
                self._deferred_rows[completion] = _DeferredRow(step_index, row_output)

    def _process_with_deadline(
        self, completion: Completion, stop: int, rows: range, output: StepOutput, commit: _Commit
    ) -> None:
        """Process rows that may take long, unless the deadline has passed and their client has been served."""
        self._commit_tokens(completion, stop - len(rows))
        start_time, client = time.perf_counter(), self._scheduler.running[completion]
        commit.is_late = start_time > commit.deadline
        if commit.is_late and client in commit.served_clients and _can_defer(completion, stop, rows):
            completion.draft_token_ids = []
            return
        commit.served_clients.add(client)
        if completion.state.is_prefilled:
            self._process_decode(completion, rows, output, commit)
            completion.host_seconds = time.perf_counter() - start_time
        else:
            self._process_prefill(completion, stop, rows, output, commit)
        if completion.sampler.uses_runner_token and not completion.has_host_work:
            completion.host_seconds = 0.0

    def _process_decode(self, completion: Completion, rows: range, output: StepOutput, commit: _Commit) -> None:
        """Append a token for the first row, and for each later row whose draft token was the one chosen."""
        if draft := completion.draft_token_ids:
            completion.draft_token_ids = []
            self.num_draft_tokens += len(draft)
        for row in rows:
            length, runner_token = len(completion.token_ids), output.token_ids[row]
            if runner_token < 0:
                raise LowbitError(_NOT_FINITE_MESSAGE)
            update = completion.append_token(output.logits, row, runner_token, commit.is_late)
            if update is None:
                return
            self._commit_tokens(completion, length)
            commit.updates.append(update)
            if update.finish_reason:
                self._finish_completion(completion)
                return
            if not draft or completion.token_ids[-1] != draft.pop(0):
                return
            self.num_accepted_tokens += 1

    def _process_prefill(self, first: Completion, stop: int, rows: range, output: StepOutput, commit: _Commit) -> None:
        if min(output.token_ids[rows.start : rows.stop]) < 0:
            raise LowbitError(_NOT_FINITE_MESSAGE)
        start_time = time.perf_counter()
        first.state.add_prompt_logits(stop - len(rows), output.logits[rows.start : rows.stop])
        first.host_seconds = (time.perf_counter() - start_time) / len(rows)
        if stop < len(first.token_ids):
            self._commit_tokens(first, stop)
            return
        self._commit_tokens(first, stop - 1)
        first.state.finish_prefill(first.num_cached_tokens)
        self._sample_first_tokens(self._fork_completions(first), rows[-1], output, commit)

    def _fork_completions(self, first: Completion) -> list[Completion]:
        """Queue the other sequences of a request, and return all `n`."""
        request = first.state.request
        forks = [first.fork(index) for index in range(1, request.params.n)]
        for completion in reversed(forks):
            self._scheduler.add_sequence(completion, request.client_id, at_front=True)
        self._requests[request.request_id] += forks
        return [first, *forks]

    def _sample_first_tokens(
        self, completions: list[Completion], row: int, output: StepOutput, commit: _Commit
    ) -> None:
        """Sample from the prompt's last row until the deadline. The remaining sequences will compute that row."""
        first = completions[0]
        state, prompt_length = first.state, len(first.token_ids)
        for completion in completions:
            update: Update | None
            if state.max_tokens:
                update = completion.append_token(output.logits, row, output.token_ids[row], commit.is_late)
            else:
                update = state.make_first_update(completion.index)
                update.finish_reason = "length"
            if update:
                completion.logits_start = prompt_length
                if completion is first:
                    self._commit_tokens(first, prompt_length)
                commit.updates.append(update)
                if update.finish_reason:
                    self._finish_completion(completion)
            if state.max_tokens and time.perf_counter() > commit.deadline:
                return

    def _finish_completion(self, completion: Completion) -> None:
        self._scheduler.remove_sequence(completion)
        completion.state.unfinished_indices.remove(completion.index)

    def _fail_request(self, completion: Completion, error: str, commit: _Commit) -> None:
        state = completion.state
        for sibling in self._requests[state.request.request_id]:
            self._scheduler.remove_sequence(sibling)
        commit.updates += state.make_error_updates(error, is_invalid_request=error != _NOT_FINITE_MESSAGE)


def _can_defer(completion: Completion, stop: int, rows: range) -> bool:
    """Return whether the rows can wait. With a recurrent state, only a last row with no step after it is copied."""
    if not completion.state.model.has_state:
        return True
    return len(rows) == 1 and stop == len(completion.token_ids) and not completion.can_overlap()
