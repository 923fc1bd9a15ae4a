"""The kernels without a convolution: per-pixel expressions, and padding."""

from engines.backends.winograd.instruction_sets import InstructionSet
from engines.backends.winograd.kernels.block import BlockKernel
from engines.backends.winograd.kernels.expressions import ExpressionEmitter
from engines.backends.winograd.kernels.simd import INT8, Function, Value
from engines.backends.winograd.kernels.specs import BorderSpec, Header, PointwiseSpec

_MIN_VECTOR_WIDTH = 4


def build_pointwise_kernel(name: str, spec: PointwiseSpec, target: InstructionSet) -> Function:
    """Return a kernel that accesses exactly the pixels of its block, so its operands may be the caller's arrays."""
    kernel = BlockKernel(name, spec.operands, target)
    channel_count = max(_MIN_VECTOR_WIDTH, *(instruction.channel_count for instruction in spec.instructions))
    emitter = ExpressionEmitter(kernel, spec, min(target.lane_count, 1 << (channel_count - 1).bit_length()))
    with kernel.loop(0, kernel.row_count) as rows, kernel.loop(0, kernel.column_count) as columns:
        emitter.emit_pixel(rows.index, columns.index)
    kernel.builder.ret_void()
    return kernel


def build_border_kernel(name: str, spec: BorderSpec, target: InstructionSet) -> Function:
    """Return a kernel that pads the sides on which its block touches the edge of the image.

    At the bottom and the right, the padding starts at the image and ends `spec.width` past the last Winograd tile.
    """
    kernel = BlockKernel(name, spec.operands, target)
    operand, zero = kernel.operands[0], kernel.x.coerce(0)
    row_count, column_count = kernel.row_count, kernel.column_count

    def get_padded_range(start: Value, count: Value, limit: Header) -> tuple[Value, Value]:
        padded_count = (count + (target.tile_size - 1)) // target.tile_size * target.tile_size + spec.width
        is_last = (start + count).compare("==", kernel.load_header(limit))
        return start.compare("==", 0).select(zero - spec.width, 0), is_last.select(padded_count, count)

    top, bottom = get_padded_range(kernel.y, row_count, Header.BOTTOM)
    left, right = get_padded_range(kernel.x, column_count, Header.RIGHT)
    fill_byte = kernel.load_header(Header.FILL_VALUE).cast("trunc", INT8)

    def fill_row(row: Value, start: Value, stop: Value) -> None:
        with kernel.branch_if(start.compare("<", stop)), kernel.loop(start, stop) as columns:
            if spec.is_edge:
                nearest = row.maximum(0).minimum(row_count - 1), columns.index.maximum(0).minimum(column_count - 1)
                pixel = operand.get_address(*nearest).load(INT8, operand.spec.pixel_bytes)
            else:
                pixel = fill_byte.broadcast(operand.spec.pixel_bytes)
            operand.get_address(row, columns.index).store(pixel)

    with kernel.loop(top, bottom) as rows:
        is_inside = rows.index.compare(">=", 0).apply("and_", rows.index.compare("<", row_count))
        fill_row(rows.index, left, is_inside.select(zero, column_count))
        fill_row(rows.index, column_count, right)
    kernel.builder.ret_void()
    return kernel
