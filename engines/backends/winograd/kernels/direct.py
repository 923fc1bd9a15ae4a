"""Direct FP32 convolution, for filters of any size: the first layer, 1×1 layers, and color conversions."""

from engines.backends.winograd.instruction_sets import InstructionSet
from engines.backends.winograd.kernels.block import BlockKernel, load_word
from engines.backends.winograd.kernels.expressions import ExpressionEmitter
from engines.backends.winograd.kernels.simd import FLOAT, Function
from engines.backends.winograd.kernels.specs import DirectSpec, Header


def build_direct_kernel(name: str, spec: DirectSpec, target: InstructionSet) -> Function:
    """Return a kernel that sums over a table of taps, each an input channel at an offset from the output pixel."""
    kernel, lane_count = BlockKernel(name, spec.operands, target), target.lane_count
    source, emitter = kernel.operands[0], ExpressionEmitter(kernel, spec, lane_count)
    vector_count = target.count_vectors(spec.output_channel_count)
    pixel_count, panel_size = target.get_blocking(vector_count)
    weights, taps, tap_count = (kernel.load_header(word) for word in (Header.WEIGHTS, Header.TAPS, Header.TAP_COUNT))
    vector_bytes, zeros = 4 * lane_count, [kernel.create_zeros(FLOAT, lane_count)] * pixel_count * panel_size

    with (
        kernel.loop(0, kernel.row_count) as rows,
        kernel.loop(0, kernel.column_count, pixel_count) as columns,
        kernel.loop(0, vector_count, panel_size) as panels,
    ):
        center, panel = source.get_address(rows.index, columns.index), weights + panels.index * tap_count * vector_bytes
        with kernel.loop(0, tap_count, carried=zeros) as sums:
            pixels = center + load_word(taps, sums.index * 2) * source.row_bytes + load_word(taps, sums.index * 2 + 1)
            filters = panel + sums.index * (panel_size * vector_bytes)
            vectors = [(filters + index * vector_bytes).load(FLOAT, lane_count) for index in range(panel_size)]
            for pixel in range(pixel_count):
                scalar = (pixels + pixel * source.spec.pixel_bytes).load(FLOAT).broadcast(lane_count)
                for index, vector in enumerate(vectors, pixel * panel_size):
                    sums.carried[index] = scalar.multiply_add(vector, sums.carried[index])
        for index, result in enumerate(sums.carried):
            pixel, vector_index = divmod(index, panel_size)
            emitter.emit_epilogue(result, rows.index, columns.index + pixel, (panels.index + vector_index) * lane_count)
    kernel.builder.ret_void()
    return kernel
