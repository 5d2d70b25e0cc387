"""The loop in which every thread replays a command buffer.

Task numbers increase across commands and steps. A thread claims tasks by raising `CLAIMED` toward `LIMIT`, and the
thread that finishes a command's last task publishes the next command. No thread waits for one that holds no task, so a
late or sleeping thread costs nothing.

A claim fixes the count of tasks, and not their indices. Each thread takes them from its own partition first. So it
reads weights sequentially, and finds the rows that it wrote for one command in its CPU cache for the next.
"""

from lowbit.backends.cpu.compiler.language import Pointer, compiled
from lowbit.backends.cpu.compiler.pointers import (
    acquire,
    call_address,
    cast_to_pointer,
    compare_and_swap,
    fetch_add,
    pause,
    prefetch,
    release,
)

# A command's words. It has `ceil(*COUNT / DIVISOR) * MULTIPLIER` tasks, claimed MIN_CLAIM to MAX_CLAIM at a time.
KERNEL, COUNT, DIVISOR, MULTIPLIER, MIN_CLAIM, MAX_CLAIM, ARGUMENTS = range(7)
COMMAND_WORDS = 64

# The threads' shared state, in three cache lines by writer. PARTITION_CURSORS is the first of one for each thread.
COMMANDS, LENGTH, THREADS, YIELD, SLEEP, SLEEP_ARGUMENT = range(6)
DONE = 16
CLAIMED, LIMIT, BASE, CURRENT, CLAIM_RANGE, RUNNING, PARTITION_CURSORS = range(32, 39)

_CLAIMS_BEFORE_YIELD = 32
_SPINS_BEFORE_SLEEP = 4_000  # some 100 microseconds
_SPINS_BEFORE_RETURN = 50_000  # long enough for the engine to prepare the next step


@compiled
def _publish_next_command(state: Pointer, index: int, base: int, scratch: Pointer) -> None:
    """Publish the next command that has more than `MIN_CLAIM` tasks, after running the smaller ones before it."""
    for current in range(index, state[LENGTH]):
        command = cast_to_pointer(state[COMMANDS], state) + current * COMMAND_WORDS
        for line in range(0, COMMAND_WORDS, 8):
            prefetch(command + COMMAND_WORDS + line)
        num_units = cast_to_pointer(command[COUNT], state)[0]
        tasks = (num_units + command[DIVISOR] - 1) // command[DIVISOR] * command[MULTIPLIER]
        if tasks > command[MIN_CLAIM]:
            for partition in range(state[THREADS]):
                state[PARTITION_CURSORS + partition] = 0
            state[BASE] = base
            state[CURRENT] = current
            state[CLAIM_RANGE] = command[MIN_CLAIM] << 32 | command[MAX_CLAIM]
            release(state + LIMIT, base + tasks)
            return
        if tasks:
            call_address(command[KERNEL], command + ARGUMENTS, 0, tasks, scratch)
    release(state + RUNNING, 0)


@compiled
def _run_tasks(state: Pointer, command: Pointer, tasks: int, count: int, partition: int, scratch: Pointer) -> None:
    """Run `count` of a command's tasks, from `partition` and then from the following partitions."""
    threads = state[THREADS]
    while count:
        first = tasks * partition // threads + fetch_add(state + (PARTITION_CURSORS + partition), count)
        last = min(first + count, tasks * (partition + 1) // threads)
        if first < last:
            call_address(command[KERNEL], command + ARGUMENTS, first, last, scratch)
            count -= last - first
        partition = (partition + 1) % threads


@compiled
def replay(thread: int, _: int, scratch: Pointer, state: Pointer) -> None:
    """Run tasks. Thread 0 starts the commands and returns at their end. The others return after spinning idle."""
    if thread == 0:
        release(state + RUNNING, 1)
        _publish_next_command(state, 0, state[LIMIT], scratch)
    spins = waits = claims = 0
    while True:
        claimed = acquire(state + CLAIMED)
        limit = acquire(state + LIMIT)
        if claimed < limit:
            # These may belong to a later command, but then the claim fails.
            min_claim, max_claim = divmod(acquire(state + CLAIM_RANGE), 1 << 32)
            count = min(limit - claimed, max(min_claim, min((limit - claimed) // (state[THREADS] + 1), max_claim)))
            if compare_and_swap(state + CLAIMED, claimed, claimed + count):
                current = state[CURRENT]
                command = cast_to_pointer(state[COMMANDS], state) + current * COMMAND_WORDS
                _run_tasks(state, command, limit - state[BASE], count, thread, scratch)
                if fetch_add(state + DONE, count) + count == limit:
                    _publish_next_command(state, current + 1, limit, scratch)
                claims += 1
                if thread and claims % _CLAIMS_BEFORE_YIELD == 0:
                    call_address(state[YIELD])  # preemption costs less here than while holding a task
            spins = waits = 0
            continue
        running = acquire(state + RUNNING)
        if not running and (thread == 0 or spins > _SPINS_BEFORE_RETURN):
            return
        spins += 1
        waits = (waits + 1) * running
        if waits > _SPINS_BEFORE_SLEEP:
            # The thread with the last task may be waiting for this core.
            call_address(state[SLEEP], state[SLEEP_ARGUMENT])
        else:
            pause()
