"""3×3 convolution by Winograd's algorithm (Lavin and Gray, 2016).

A direct convolution needs 9 multiplications a pixel. F(4×4, 3×3) needs 36 for a tile of 16 pixels, and F(6×6, 3×3)
needs 64 for 36. For a row of tiles, a kernel transforms the input, multiplies by the transformed filters at each of the
36 or 64 positions, and transforms the products back.

The integer variant of F(4×4, 3×3) computes a uint8 × int8 convolution exactly. Transformed inputs (at most 100 × 255)
and filters (at most 144 × 128) fit int16, and the rest is int32 arithmetic modulo 2**32. It yields 576 times the sum.
The odd factor 9 is invertible modulo 2**32, so any sum below 2**25 is recovered, as 64 times its value.
"""

from collections.abc import Callable, Sequence
from functools import partial

from llvmlite import ir

from engines.backends.winograd.instruction_sets import TILES_PER_BLOCK, InstructionSet
from engines.backends.winograd.kernels.block import BlockKernel
from engines.backends.winograd.kernels.expressions import ExpressionEmitter
from engines.backends.winograd.kernels.simd import FLOAT, INT8, INT16, INT32, Function, Value
from engines.backends.winograd.kernels.specs import CACHE_LINE_BYTES, Header, WinogradSpec
from engines.backends.winograd.kernels.transforms import INPUT_TRANSFORMS, OUTPUT_TRANSFORMS, Transform

_INVERSE_OF_NINE = pow(9, -1, 2**32)
_MAX_UNROLL = 4

Index = Value | int


class _WinogradEmitter:
    def __init__(self, name: str, spec: WinogradSpec, target: InstructionSet) -> None:
        self.kernel, self._spec, self._target = BlockKernel(name, spec.operands, target), spec, target
        self._layout = spec.get_scratch_layout(target)
        self._inputs, self._products = self.kernel.scratch + self._layout.input_offset, self.kernel.scratch
        self._sum_type = INT32 if spec.is_integer else FLOAT
        self._input_size, self._vector_bytes = target.tile_size + 2, 4 * target.lane_count
        self._vector_count = target.count_vectors(spec.output_channel_count)
        self._row_count, self._panel_size = target.get_blocking(self._vector_count, is_integer=spec.is_integer)
        # A step consumes 32 bits of each tile: one FP32 channel, or two int16 channels.
        self._step_count = -(-spec.input_channel_count // 2) if spec.is_integer else spec.input_channel_count

    def emit(self) -> None:
        kernel, tile_size = self.kernel, self._target.tile_size
        tile_count = (kernel.column_count + (tile_size - 1)) // tile_size
        with kernel.loop(0, tile_count) as tiles:
            self._emit_input_transform(tiles.index)
        with kernel.loop(0, self._input_size**2) as positions:
            self._emit_matrix_product(positions.index, tile_count)
        with kernel.loop(0, tile_count) as tiles:
            self._emit_output_transform(tiles.index)
        kernel.builder.ret_void()

    def _transform_tile(
        self,
        transform: Transform,
        load: Callable[[Index, Index], Value],
        store: Callable[[Index, Index, Value], None],
        get_scratch_address: Callable[[Index, Index], Value],
    ) -> None:
        """Apply `transform` to the columns, then the rows. With few registers it loops through the scratch memory."""
        indices = range(self._input_size)
        if self._target.register_count >= 32:
            columns = [transform([load(row, column) for row in indices]) for column in indices]
            for row, values in enumerate(zip(*columns, strict=True)):
                for column, value in enumerate(transform(values)):
                    store(row, column, value)
            return
        with self.kernel.loop(0, self._input_size) as column_loop:
            results = transform([load(row, column_loop.index) for row in indices])
            for row, value in enumerate(results):
                get_scratch_address(row, column_loop.index).store(value)
        with self.kernel.loop(0, len(results)) as row_loop:
            addresses = (get_scratch_address(row_loop.index, column) for column in indices)
            inputs = [address.load(results[0].element_type, results[0].lane_count) for address in addresses]
            for column, value in enumerate(transform(inputs)):
                store(row_loop.index, column, value)

    def _locate_position(self, first_plane: Value, plane_bytes: int, row: Index, column: Index) -> Value:
        return first_plane + row * (self._input_size * plane_bytes) + column * plane_bytes

    def _emit_input_transform(self, tile: Value) -> None:
        source, layout, is_integer = self.kernel.operands[0], self._layout, self._spec.is_integer

        def transform_vector(offset: Index, byte_count: int) -> None:
            pixels = source.get_address(-1, tile * self._target.tile_size - 1) + (offset // 2 if is_integer else offset)
            first_plane = self._inputs + tile * layout.input_tile_bytes + offset
            locate = partial(self._locate_position, first_plane, layout.input_plane_bytes)

            def load(row: Index, column: Index) -> Value:
                address = pixels + source.row_bytes * row + column * source.spec.pixel_bytes
                if is_integer:
                    return address.load(INT8, byte_count // 2).convert("zext", INT16)
                return address.load(FLOAT, byte_count // 4)

            def store(row: Index, column: Index, value: Value) -> None:
                locate(row, column).store(value)

            self._transform_tile(INPUT_TRANSFORMS[self._target.tile_size], load, store, locate)

        remainder = layout.input_tile_bytes % self._vector_bytes
        if layout.input_tile_bytes > remainder:
            with self.kernel.loop(0, layout.input_tile_bytes - remainder, self._vector_bytes) as vectors:
                transform_vector(vectors.index, self._vector_bytes)
        if remainder:
            transform_vector(layout.input_tile_bytes - remainder, remainder)

    def _emit_matrix_product(self, position: Value, tile_count: Value) -> None:
        kernel, row_count, panel_size = self.kernel, self._row_count, self._panel_size
        matrix_bytes = self._vector_count * self._step_count * self._vector_bytes
        weights = kernel.load_header(Header.WEIGHTS) + position * matrix_bytes
        streams = [*self._list_prefetch_streams(position), (weights + matrix_bytes, matrix_bytes)]
        calls_per_panel = TILES_PER_BLOCK // row_count
        call_count = self._vector_count // panel_size * calls_per_panel
        half_row_count = row_count // 2

        with kernel.loop(0, self._vector_count, panel_size) as panels:
            panel = weights + panels.index * (self._step_count * self._vector_bytes)
            emit_rows = partial(self._emit_rows, position, panel, panels.index)
            # The last tiles take the half-height variant if they fit it.
            stop = (tile_count + (row_count - half_row_count - 1)) // row_count * row_count
            with kernel.branch_if(stop.compare(">", 0)), kernel.loop(0, stop, row_count) as tiles:
                call_index = panels.index // panel_size * calls_per_panel + tiles.index // row_count
                parts = [(address, -(-byte_count // call_count)) for address, byte_count in streams]
                emit_rows(tiles.index, row_count, [(address + call_index * size, size) for address, size in parts])
            with kernel.branch_if(stop.compare("<", tile_count)):
                emit_rows(stop, half_row_count, [])

    def _emit_rows(
        self,
        position: Value,
        panel: Value,
        first_vector: Value,
        first_tile: Value,
        row_count: int,
        prefetch_ranges: Sequence[tuple[Value, int]],
    ) -> None:
        """Multiply `row_count` tiles by one panel of filters, in registers, and spread the prefetches over the loop."""
        kernel, layout, panel_size, lane_count = self.kernel, self._layout, self._panel_size, self._target.lane_count
        unroll = next(factor for factor in range(_MAX_UNROLL, 0, -1) if self._step_count % factor == 0)
        unroll = unroll if prefetch_ranges else 1
        iteration_count = self._step_count // unroll
        inputs = self._inputs + position * layout.input_plane_bytes + first_tile * layout.input_tile_bytes
        zeros = [kernel.create_zeros(self._sum_type, lane_count)] * row_count * panel_size
        with kernel.loop(0, iteration_count, carried=zeros) as sums:
            for address, byte_count in prefetch_ranges:
                stride = -(-byte_count // iteration_count)
                for line in range(0, stride, CACHE_LINE_BYTES):
                    (address + sums.index * stride + line).prefetch()
            for step in range(unroll):
                offset = sums.index * (4 * unroll) + 4 * step
                filters = (
                    panel + offset * (panel_size * lane_count) + i * self._vector_bytes for i in range(panel_size)
                )
                vectors = [address.load(self._sum_type, lane_count) for address in filters]
                for row in range(row_count):
                    scalar = (inputs + offset + row * layout.input_tile_bytes).load(self._sum_type)
                    broadcast = scalar.broadcast(lane_count)
                    for index, vector in enumerate(vectors, row * panel_size):
                        sums.carried[index] = self._accumulate(sums.carried[index], broadcast, vector)
        products = self._products + position * layout.output_plane_bytes + first_tile * layout.output_tile_bytes
        for index, product in enumerate(sums.carried):
            row, vector_index = divmod(index, panel_size)
            offset = (first_vector + vector_index) * self._vector_bytes
            (products + offset + row * layout.output_tile_bytes).store(product)

    def _list_prefetch_streams(self, position: Value) -> list[tuple[Value, int]]:
        """Return the address and the size of each memory range to prefetch during the product at one position.

        The transforms would otherwise wait for memory while the multipliers idle. Together the ranges cover the new
        input rows of the block below, and this block of each other operand.
        """
        streams, tile_size = [], self._target.tile_size
        parts_per_row = self._input_size**2 // tile_size
        for index, operand in enumerate(self.kernel.operands):
            first_row, first_column = (0, 0) if index else (tile_size + 1, -1)
            row_bytes = (self._target.block_width - 2 * first_column) * operand.spec.pixel_bytes
            byte_count = -(-row_bytes // parts_per_row)
            row = operand.get_address((position // parts_per_row).minimum(tile_size - 1) + first_row, first_column)
            streams.append((row + position % parts_per_row * byte_count, byte_count))
        return streams

    def _accumulate(self, total: Value, inputs: Value, filters: Value) -> Value:
        if not self._spec.is_integer:
            return inputs.multiply_add(filters, total)
        if self._target.pair_product is None:
            (input_low, input_high), (filter_low, filter_high) = (
                (pairs.apply("shl", 16).apply("ashr", 16), pairs.apply("ashr", 16)) for pairs in (inputs, filters)
            )
            return total + input_low * filter_low + input_high * filter_high
        words = [pairs.cast("bitcast", ir.VectorType(INT16, 2 * total.lane_count)) for pairs in (inputs, filters)]
        if self._target.has_vnni:
            return self.kernel.call(f"llvm.x86.avx512.vpdpwssd.{32 * total.lane_count}", total.llvm.type, total, *words)
        return total + self.kernel.call(self._target.pair_product, total.llvm.type, *words)

    def _emit_output_transform(self, tile: Value) -> None:
        layout, lane_count, tile_size = self._layout, self._target.lane_count, self._target.tile_size
        emitter = ExpressionEmitter(self.kernel, self._spec, lane_count)
        with self.kernel.loop(0, self._spec.output_channel_count, lane_count) as channels:
            first_plane = self._products + tile * layout.output_tile_bytes + channels.index * 4
            locate = partial(self._locate_position, first_plane, layout.output_plane_bytes)

            def load(row: Index, column: Index) -> Value:
                return locate(row, column).load(self._sum_type, lane_count)

            def store(row: Index, column: Index, value: Value) -> None:
                result = (value * _INVERSE_OF_NINE).convert("sitofp", FLOAT) if self._spec.is_integer else value
                emitter.emit_epilogue(result, row, tile * tile_size + column, channels.index)

            self._transform_tile(OUTPUT_TRANSFORMS[tile_size], load, store, locate)


def build_winograd_kernel(name: str, spec: WinogradSpec, target: InstructionSet) -> Function:
    """Return a kernel that computes whole tiles, and so writes past the last row and column of the image."""
    emitter = _WinogradEmitter(name, spec, target)
    emitter.emit()
    return emitter.kernel
