"""The loop that each thread runs. A task is one pass over consecutive blocks, from top to bottom.

Tasks are claimed in order, and only when every task of the earlier passes has finished. So a run needs no particular
number of threads, and a thread that arrives late delays nobody.
"""

from engines.backends.winograd.instruction_sets import InstructionSet
from engines.backends.winograd.kernels.block import load_word
from engines.backends.winograd.kernels.simd import INT64, Function, Value
from engines.backends.winograd.kernels.specs import Header, Plan

_MAX_SPIN_COUNT = 60_000
"""Tens of microseconds of polling. Sleeping after that frees the core if the awaited thread was preempted."""


def build_dispatcher(name: str, target: InstructionSet) -> Function:
    """Return `int64 dispatch(plan, scratch)`: 1 when no task is left, or 0 to sleep and call it again."""
    function = Function(name, 2, INT64)
    (plan, scratch), builder = function.parameters, function.builder
    started, finished = ((plan + 8 * word).to_pointer(INT64) for word in (Plan.STARTED_COUNT, Plan.FINISHED_COUNT))
    task_count, tasks_per_pass = load_word(plan, Plan.TASK_COUNT), load_word(plan, Plan.TASKS_PER_PASS)

    with function.loop(0, 1, 0):  # Ends by a return.
        task = Value(function, builder.load_atomic(started, "monotonic", 8))
        with function.branch_if(task.compare(">=", task_count)):
            builder.ret(INT64(1))
        pass_index = task // tasks_per_pass
        with function.loop(0, _MAX_SPIN_COUNT) as spins:
            finished_count = Value(function, builder.load_atomic(finished, "acquire", 8))
            is_ready = finished_count.compare(">=", pass_index * tasks_per_pass)
            spins.index = is_ready.select(spins.index.coerce(_MAX_SPIN_COUNT), spins.index)
        with function.branch_if(is_ready.apply("xor", 1)):
            builder.ret(INT64(0))
        exchange = builder.cmpxchg(started, task.llvm, (task + 1).llvm, "monotonic")
        with builder.if_then(builder.extract_value(exchange, 1)):
            _emit_task(function, target, plan, scratch, pass_index, task % tasks_per_pass)
            builder.atomic_rmw("add", finished, INT64(1), "release")
    builder.unreachable()
    return function


def _emit_task(
    function: Function, target: InstructionSet, plan: Value, scratch: Value, pass_index: Value, task: Value
) -> None:
    tasks, passes, blocks_per_column = (
        load_word(plan, word) for word in (Plan.TASKS, Plan.PASSES, Plan.BLOCKS_PER_COLUMN)
    )
    with (
        function.loop(load_word(tasks, task), load_word(tasks, task + 1)) as blocks,
        function.loop(load_word(passes, pass_index), load_word(passes, pass_index + 1)) as calls,
    ):
        y = blocks.index % blocks_per_column * target.tile_size
        x = blocks.index // blocks_per_column * target.block_width
        arguments = load_word(load_word(plan, Plan.CALLS), calls.index)
        top, left = y.maximum(load_word(arguments, Header.TOP)), x.maximum(load_word(arguments, Header.LEFT))
        row_count = (y + target.tile_size).minimum(load_word(arguments, Header.BOTTOM)) - top
        column_count = (x + target.block_width).minimum(load_word(arguments, Header.RIGHT)) - left
        with function.branch_if(row_count.minimum(column_count).compare(">", 0)):
            address = load_word(arguments, Header.FUNCTION)
            function.call_address(address, arguments, scratch, top, left, row_count, column_count)
