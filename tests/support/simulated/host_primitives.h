// primitives.cuh for the CPU. The threads of a block are coroutines, and a warp instruction is a barrier for all of them.

#include <math.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __shared__ static
#define __launch_bounds__(...)

typedef unsigned short half;
constexpr int MAX_THREADS = 256;

static struct { unsigned x; } threadIdx, blockIdx, blockDim;
static ucontext_t scheduler, threads[MAX_THREADS];

static int min(int a, int b) { return a < b ? a : b; }
static int max(int a, int b) { return a > b ? a : b; }
static float to_float(half bits) { _Float16 value; memcpy(&value, &bits, 2); return value; }
static half to_half(float wide) { _Float16 value = wide; half bits; memcpy(&bits, &value, 2); return bits; }
static void __syncthreads() { swapcontext(&threads[threadIdx.x], &scheduler); }
static void wait_for_copies() {}

static void copy_async(half* target, const half* source, bool is_valid) {
  if (((size_t)target | (size_t)source) % 16) __builtin_trap();
  is_valid ? memcpy(target, source, 16) : memset(target, 0, 16);
}

// Consecutive instructions publish their operands in alternating buffers, so that each needs one barrier.
static int step_counts[MAX_THREADS];

static void load_matrices(unsigned (&fragment)[4], const half* row) {
  static const half* rows[2][MAX_THREADS];
  const int lane = threadIdx.x % 32, warp = threadIdx.x - lane, buffer = step_counts[threadIdx.x]++ % 2;
  if ((size_t)row % 16) __builtin_trap();
  rows[buffer][threadIdx.x] = row;
  __syncthreads();
  for (int i = 0; i < 4; ++i) memcpy(&fragment[i], rows[buffer][warp + 8 * i + lane / 4] + lane % 4 * 2, 4);
}

static void multiply_matrices(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  static float left[2][MAX_THREADS / 32][16][16], right[2][MAX_THREADS / 32][16][8];
  const int group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2, buffer = step_counts[threadIdx.x]++ % 2;
  auto& A = left[buffer][threadIdx.x / 32];
  auto& B = right[buffer][threadIdx.x / 32];
  for (int i = 0; i < 8; ++i) A[group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] = to_float(a[i / 2] >> i % 2 * 16);
  for (int i = 0; i < 4; ++i) B[pair + i % 2 + i / 2 * 8][group] = to_float((i < 2 ? b0 : b1) >> i % 2 * 16);
  __syncthreads();
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 16; ++k) sums[i] += A[group + i / 2 * 8][k] * B[k][pair + i % 2];
}

template <typename... Parameters>
static void launch_grid(void (*kernel)(Parameters...), int block_count, int thread_count, long long* values,
                        bool has_barriers) {
  static char stacks[MAX_THREADS][1 << 16];
  static void (*function)(Parameters...);
  static long long* arguments;
  static bool is_finished;
  struct Call { Call(Parameters... parameters) { function(parameters...); } };  // Braces evaluate in order.
  void (*run_thread)() = [] { long long* next = arguments; Call{(Parameters)*next++...}; is_finished = true; };
  function = kernel, arguments = values, blockDim.x = thread_count;
  for (blockIdx.x = 0; blockIdx.x < block_count; ++blockIdx.x) {
    is_finished = false;
    for (threadIdx.x = 0; threadIdx.x < thread_count; ++threadIdx.x) {
      if (!has_barriers) { run_thread(); continue; }
      ucontext_t& thread = threads[threadIdx.x];
      getcontext(&thread);
      thread.uc_stack.ss_sp = stacks[threadIdx.x], thread.uc_stack.ss_size = sizeof stacks[0], thread.uc_link = &scheduler;
      makecontext(&thread, run_thread, 0);
    }
    while (!is_finished)
      for (threadIdx.x = 0; threadIdx.x < thread_count; ++threadIdx.x) swapcontext(&scheduler, &threads[threadIdx.x]);
  }
}
