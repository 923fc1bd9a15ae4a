"""Fuses a dataflow graph into kernel calls, groups the calls into passes, and assigns their buffers.

A pass runs all its calls on one block of pixels before the next block. A value that never leaves its pass stays in the
thread's scratch memory, and so in the cache. A new pass starts where a convolution reads neighboring blocks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from engines.backends.winograd.dataflow import (
    ArrayAccess,
    Constant,
    Convolution,
    Node,
    Padding,
    Select,
    create_elementwise,
    sort_nodes,
)
from engines.backends.winograd.instruction_sets import InstructionSet
from engines.backends.winograd.kernels.specs import (
    CACHE_LINE_BYTES,
    BorderSpec,
    DirectSpec,
    Instruction,
    KernelSpec,
    OperandSpec,
    PointwiseSpec,
    WinogradSpec,
    round_up,
)
from engines.backends.winograd.weight_packing import pack_direct_filters, pack_winograd_filters
from engines.backends.winograd.workspace import copy_aligned


@dataclass(eq=False)
class Buffer:
    """The memory of a value that one call passes to another."""

    spec: OperandSpec
    first_pass: int
    last_pass: int
    padding: Padding | None = None
    scratch_offset: int | None = None
    slot: int = 0
    """Unless it is in the scratch memory: its index in `Schedule.slot_pixel_bytes`."""


@dataclass(frozen=True, eq=False)
class Call:
    """A kernel, and those of its arguments that do not depend on the size."""

    spec: KernelSpec
    operands: Sequence[Buffer | ArrayAccess]
    constants: np.ndarray | None = None
    weights: np.ndarray | None = None
    taps: np.ndarray | None = None
    fill_value: int = 0
    sole_output: str | None = None
    """The name of the array that it writes, if it writes nothing else. Such a call can skip part of the grid."""


@dataclass(eq=False)
class _Fusion:
    """The nodes of one call."""

    nodes: list[Node]
    pass_index: int

    def accepts(self, node: Node) -> bool:
        first, last = self.nodes[0], self.nodes[-1]
        if isinstance(node, Convolution):
            return False
        if isinstance(first, Convolution):
            return type(node) is Node and node.channel_count == first.channel_count
        return not (
            isinstance(last, ArrayAccess) and last.op == "write" and last.run_index == last.layout.run_indices[-1]
        )


@dataclass
class Schedule:
    """The calls of each pass, and the memory that they need."""

    target: InstructionSet
    passes: list[list[Call]]
    slot_pixel_bytes: list[int] = field(default_factory=list)
    """One for each whole-image buffer. Values whose lifetimes do not overlap share one."""
    border_width: int = 0
    scratch_bytes: int = 0


def create_schedule(writes: Sequence[ArrayAccess], target: InstructionSet) -> Schedule:
    """Return the schedule that computes `writes`."""
    paddings = _assign_paddings(writes)
    # With the padded inputs of shallow branches ready, each such branch joins the pass of its consumer.
    nodes = sort_nodes([*(source for source in paddings if not source.depth), *writes])
    if any(isinstance(node, Convolution) and node.filters.dtype == np.int8 for node in nodes):
        target = replace(target, tile_size=4)
    fusions = _fuse_nodes([node for node in nodes if not isinstance(node, Constant)])
    buffers = _create_buffers(fusions, paddings, target)

    schedule = Schedule(target, [[] for _ in range(fusions[-1].pass_index + 1)])
    schedule.border_width = max((node.radius for node in nodes if isinstance(node, Convolution)), default=0)
    for fusion in fusions:
        call = _create_call(fusion, buffers, target)
        schedule.passes[fusion.pass_index].append(call)
        if isinstance(call.spec, WinogradSpec):
            schedule.scratch_bytes = max(schedule.scratch_bytes, call.spec.get_scratch_layout(target).byte_count)
    for buffer in buffers.values():
        if buffer.padding:
            spec = BorderSpec((buffer.spec,), schedule.border_width, buffer.padding.is_edge)
            schedule.passes[buffer.first_pass].append(Call(spec, [buffer], fill_value=buffer.padding.fill_value))
    _allocate_buffers(schedule, list(buffers.values()))
    return schedule


def _assign_paddings(writes: Sequence[ArrayAccess]) -> dict[Node, Padding]:
    """Return the padding of each value that needs one. A convolution that needs another gets a copy as its input."""
    paddings: dict[Node, Padding] = {}
    copies: dict[tuple[Node, Padding], Node] = {}
    for node in sort_nodes(writes):
        if isinstance(node, Convolution) and node.radius:
            source = node.inputs[0]
            if paddings.setdefault(source, node.padding) != node.padding:
                copy = create_elementwise("saturate" if source.op == "saturate" else "copy", source)
                node.inputs = (copies.setdefault((source, node.padding), copy),)
                paddings[node.inputs[0]] = node.padding
    return paddings


def _fuse_nodes(nodes: Sequence[Node]) -> list[_Fusion]:
    fusions: list[_Fusion] = []
    pass_nodes: set[Node] = set()
    pass_index = 0
    for node in nodes:
        if isinstance(node, Convolution) and node.radius and node.inputs[0] in pass_nodes:
            pass_index, pass_nodes = pass_index + 1, set()
        pass_nodes.add(node)
        if fusions and fusions[-1].accepts(node):
            fusions[-1].nodes.append(node)
        else:
            fusions.append(_Fusion([node], pass_index))
    return fusions


def _create_buffers(
    fusions: Sequence[_Fusion], paddings: dict[Node, Padding], target: InstructionSet
) -> dict[Node, Buffer]:
    producers = {node: fusion for fusion in fusions for node in fusion.nodes}
    buffers: dict[Node, Buffer] = {}
    for node, fusion in producers.items():
        for source in node.inputs:
            if producers.get(source, fusion) is not fusion:
                dtype = source.storage_dtype
                spec = OperandSpec(dtype, target.pad_channels(source.channel_count) * np.dtype(dtype).itemsize)
                buffers[source] = Buffer(spec, producers[source].pass_index, fusion.pass_index, paddings.get(source))
    return buffers


def _allocate_buffers(schedule: Schedule, buffers: list[Buffer]) -> None:
    target = schedule.target
    scratch_offsets = [schedule.scratch_bytes] * len(schedule.passes)
    slot_last_passes: list[int] = []
    for buffer in sorted(buffers, key=lambda buffer: buffer.first_pass):
        pixel_bytes = buffer.spec.pixel_bytes
        if buffer.first_pass == buffer.last_pass:
            buffer.scratch_offset = scratch_offsets[buffer.first_pass]
            scratch_offsets[buffer.first_pass] += target.tile_size * get_scratch_row_bytes(buffer.spec, target)
            continue
        free_slots = [
            slot
            for slot, last_pass in enumerate(slot_last_passes)
            if last_pass < buffer.first_pass and schedule.slot_pixel_bytes[slot] >= pixel_bytes
        ]
        buffer.slot = min(free_slots, key=schedule.slot_pixel_bytes.__getitem__, default=len(slot_last_passes))
        if not free_slots:
            slot_last_passes.append(0)
            schedule.slot_pixel_bytes.append(pixel_bytes)
        slot_last_passes[buffer.slot] = buffer.last_pass
    schedule.scratch_bytes = max(scratch_offsets)


def get_scratch_row_bytes(spec: OperandSpec, target: InstructionSet) -> int:
    """Return the row stride of a buffer in the scratch memory. It leaves room for a vector load at the last pixel."""
    return round_up(target.block_width * spec.pixel_bytes, CACHE_LINE_BYTES) + CACHE_LINE_BYTES


class _CallBuilder:
    def __init__(self, buffers: dict[Node, Buffer], target: InstructionSet) -> None:
        self._buffers, self._target = buffers, target
        self.operands: list[Buffer | ArrayAccess] = []
        self.instructions: list[Instruction] = []
        self.constants = np.zeros(0, np.float32)
        self._indices: dict[Node, int] = {}

    def add_node(self, node: Node) -> None:
        """Append the instructions that compute `node`, and that store it if another call needs it."""
        if isinstance(node, Convolution):
            self.operands.append(self._buffers[node.inputs[0]])
            instruction = Instruction(node.op, node.channel_count)
        else:
            instruction = Instruction(node.op, node.channel_count, tuple(map(self._get_index, node.inputs)))
        if isinstance(node, Select):
            instruction = replace(instruction, channels=node.channels)
        elif isinstance(node, ArrayAccess):
            instruction = replace(instruction, op="store" if node.inputs else "load", location=self._add_operand(node))
        self._indices[node] = self._append(instruction)
        if node in self._buffers:
            location = self._add_operand(self._buffers[node])
            self._append(Instruction("store", node.channel_count, (self._indices[node],), location))

    def _get_index(self, node: Node) -> int:
        if isinstance(node, Constant):
            offset = self.constants.nbytes
            values = np.zeros(round_up(node.channel_count, self._target.lane_count), np.float32)
            values[: node.channel_count] = node.values
            self.constants = np.concatenate([self.constants, values])
            return self._append(Instruction("constant", node.channel_count, (), offset))
        if node not in self._indices:
            location = self._add_operand(self._buffers[node])
            self._indices[node] = self._append(Instruction("load", node.channel_count, (), location))
        return self._indices[node]

    def _add_operand(self, operand: Buffer | ArrayAccess) -> int:
        self.operands.append(operand)
        return len(self.operands) - 1

    def _append(self, instruction: Instruction) -> int:
        self.instructions.append(instruction)
        return len(self.instructions) - 1


def _get_operand_spec(operand: Buffer | ArrayAccess) -> OperandSpec:
    if isinstance(operand, Buffer):
        return operand.spec
    return OperandSpec(operand.layout.dtype.name, operand.channel_count * operand.layout.dtype.itemsize)


def _create_call(fusion: _Fusion, buffers: dict[Node, Buffer], target: InstructionSet) -> Call:
    builder, first, last = _CallBuilder(buffers, target), fusion.nodes[0], fusion.nodes[-1]
    for node in fusion.nodes:
        builder.add_node(node)
    fields = tuple(map(_get_operand_spec, builder.operands)), tuple(builder.instructions)
    call = Call(PointwiseSpec(*fields), builder.operands, copy_aligned(builder.constants))
    if isinstance(first, Convolution) and first.is_winograd:
        spec = WinogradSpec(*fields, first.filters.shape[1])
        return replace(call, spec=spec, weights=pack_winograd_filters(first.filters, target))
    if isinstance(first, Convolution):
        taps, weights = pack_direct_filters(first.filters, target)
        rows, columns = (taps[:, axis] - first.filters.shape[2 + axis] // 2 for axis in range(2))
        offsets = np.stack([rows, columns * fields[0][0].pixel_bytes + 4 * taps[:, 2]], axis=1).astype(np.int64)
        return replace(call, spec=DirectSpec(*fields), weights=weights, taps=copy_aligned(offsets))
    if isinstance(last, ArrayAccess) and last.op == "write" and not any(node in buffers for node in fusion.nodes):
        return replace(call, sole_output=last.layout.name)
    return call
