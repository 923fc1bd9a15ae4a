// An FP16 NHWC convolution with its bias and a PReLU, on tensor cores, with FP32 sums.
//
// A block loads one input tile, with its halo, into shared memory. Each warp computes all output channels of WARP_ROWS
// rows of 16 pixels. convolution.py defines the upper-case parameters, and packs the filters in the order read here.

constexpr int HALO = KERNEL_SIZE - 1;
constexpr int TILE_HEIGHT = WARP_ROWS * WARP_COUNT, TILE_WIDTH = 16;
constexpr int INPUT_GROUPS = INPUT_CHANNELS / 16, OUTPUT_GROUPS = OUTPUT_CHANNELS / 16;
// An odd multiple of 16 bytes, so that the eight rows of a matrix lie in different shared memory banks.
constexpr int PIXEL_PITCH = INPUT_CHANNELS + 8;
constexpr int ROW_PITCH = (TILE_WIDTH + HALO) * PIXEL_PITCH;

extern "C" __global__ void __launch_bounds__(32 * WARP_COUNT, MIN_RESIDENT_BLOCKS)
run(const half* __restrict__ input, const Vector<unsigned, 4>* __restrict__ filters,
    const Vector<float, 4>* __restrict__ biases, const Vector<float, 4>* __restrict__ slopes,
    half* __restrict__ output, long long input_height, long long input_width) {
  __shared__ Vector<half, 8> storage[(TILE_HEIGHT + HALO) * ROW_PITCH / 8];
  half* const tile = reinterpret_cast<half*>(storage);
  const int height = input_height + 2 * PADDING - HALO, width = input_width + 2 * PADDING - HALO;
  const int tiles_per_row = (width + TILE_WIDTH - 1) / TILE_WIDTH;
  const int top = blockIdx.x / tiles_per_row * TILE_HEIGHT, left = blockIdx.x % tiles_per_row * TILE_WIDTH;
  const int lane = threadIdx.x % 32, first_row = threadIdx.x / 32 * WARP_ROWS;

  constexpr int CHUNKS = INPUT_CHANNELS / 8;
  for (unsigned i = threadIdx.x; i < (TILE_HEIGHT + HALO) * (TILE_WIDTH + HALO) * CHUNKS; i += 32 * WARP_COUNT) {
    const unsigned pixel = i / CHUNKS, channel = i % CHUNKS * 8;
    // A negative coordinate wraps to a large one.
    const unsigned y = top + pixel / (TILE_WIDTH + HALO) - PADDING, x = left + pixel % (TILE_WIDTH + HALO) - PADDING;
    const bool is_inside = y < (unsigned)input_height && x < (unsigned)input_width;
    const unsigned source_pixel = is_inside ? y * (unsigned)input_width + x : 0;
    copy_async(tile + pixel * PIXEL_PITCH + channel, input + (long long)source_pixel * INPUT_CHANNELS + channel,
               is_inside);
  }
  wait_for_copies();
  __syncthreads();

  float sums[WARP_ROWS][OUTPUT_GROUPS][2][4] = {};
  const half* const lane_tile = tile + first_row * ROW_PITCH + lane % 16 * PIXEL_PITCH + lane / 16 * 8;
#pragma unroll 1  // Unrolled, the sums spill to local memory.
  for (int dx = 0; dx < KERNEL_SIZE; ++dx) {
#pragma unroll
    for (int input_group = 0; input_group < INPUT_GROUPS; ++input_group) {
      unsigned pixels[WARP_ROWS + HALO][4];
#pragma unroll
      for (int row = 0; row < WARP_ROWS + HALO; ++row) {
        load_matrices(pixels[row], lane_tile + row * ROW_PITCH + dx * PIXEL_PITCH + input_group * 16);
      }
#pragma unroll
      for (int dy = 0; dy < KERNEL_SIZE; ++dy) {
#pragma unroll
        for (int group = 0; group < OUTPUT_GROUPS; ++group) {
          const int tap = (dx * INPUT_GROUPS + input_group) * KERNEL_SIZE + dy;
          const Vector<unsigned, 4> filter = filters[(tap * OUTPUT_GROUPS + group) * 32 + lane];
#pragma unroll
          for (int row = 0; row < WARP_ROWS; ++row) {
            multiply_matrices(sums[row][group][0], pixels[row + dy], filter.items[0], filter.items[1]);
            multiply_matrices(sums[row][group][1], pixels[row + dy], filter.items[2], filter.items[3]);
          }
        }
      }
    }
  }

  // In each group and row, a lane holds four adjacent channels of two pixels that are eight columns apart.
#pragma unroll
  for (int group = 0; group < OUTPUT_GROUPS; ++group) {
    const int quad = group * 4 + lane % 4;
    const Vector<float, 4> bias = biases[quad], slope = slopes[quad];
#pragma unroll
    for (int i = 0; i < 2 * WARP_ROWS; ++i) {
      const int y = top + first_row + i / 2, x = left + lane / 4 + i % 2 * 8;
      Vector<half, 4> result;
#pragma unroll
      for (int channel = 0; channel < 4; ++channel) {
        const float value = sums[i / 2][group][channel / 2][i % 2 * 2 + channel % 2] + bias.items[channel];
        result.items[channel] = to_half(value < 0 ? value * slope.items[channel] : value);  // NaN propagates.
      }
      if (y < height && x < width) {
        reinterpret_cast<Vector<half, 4>*>(output)[((long long)y * width + x) * (OUTPUT_CHANNELS / 4) + quad] = result;
      }
    }
  }
}
