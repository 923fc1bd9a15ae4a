// The PTX instructions that the kernels use. NVRTC has no headers, so an FP16 value is stored as its 16 bits.

typedef unsigned short half;

__device__ inline float to_float(half value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value));
  return result;
}

__device__ inline half to_half(float value) {
  half result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(value));
  return result;
}

#if __CUDA_ARCH__ >= 800

// Starts a copy of 16 bytes from global to shared memory. It writes zeros unless `is_valid`.
__device__ inline void copy_async(half* target, const half* source, bool is_valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"((unsigned)__cvta_generic_to_shared(target)), "l"(source), "r"(is_valid ? 16 : 0) : "memory");
}

__device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Loads four 8x8 matrices. Lanes 8i to 8i + 7 pass the rows of matrix i.
__device__ inline void load_matrices(unsigned (&fragment)[4], const half* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"((unsigned)__cvta_generic_to_shared(row)));
}

// Adds the product of a 16x16 and a 16x8 FP16 matrix to FP32 `sums`, across one warp.
__device__ inline void multiply_matrices(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#endif
