// Stand-ins for what NVRTC gives a kernel. The host compiler reads this ahead of the real source.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA's names
#pragma once

#include "kernel_side.h"

#define __shared__ EMULATOR_SHARED
#define __device__
#define __global__ __attribute__((visibility("default")))
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __CUDA_ARCH__ 900
struct Coordinate {
  unsigned x;
};
#define threadIdx (Coordinate{emulator_thread()})
#define blockIdx (Coordinate{emulator_block()})
#define __syncthreads emulator_barrier
#define __shfl_sync emulator_shuffle
#define __nanosleep(nanoseconds) emulator_wait()

#define memcpy __builtin_memcpy
#define __fmaf_rn __builtin_fmaf
#define __fma_rn __builtin_fma
#define __fsqrt_rn __builtin_sqrtf
#define __dsqrt_rn __builtin_sqrt

#define __cvta_generic_to_global(address) (address)

EMULATOR_UNWATCHED unsigned atomicAdd(unsigned* counter, unsigned step) {
  __tsan_volatile_write4(counter);
  return (*counter += step) - step;
}

// translate.py turns each line of PTX into a call of the function named after its instruction.

__forceinline__ void ptx_ld_global_v4_u32(unsigned& x, unsigned& y, unsigned& z, unsigned& w,
                                          const void* from) {
  unsigned words[4];
  emulator_access_16(from, false);
  emulator_copy(words, from, 16);
  x = words[0], y = words[1], z = words[2], w = words[3];
}
__forceinline__ void ptx_st_global_v4_u32(void* to, unsigned x, unsigned y, unsigned z,
                                          unsigned w) {
  const unsigned words[4] = {x, y, z, w};
  emulator_access_16(to, true);
  emulator_copy(to, words, 16);
}
inline void ptx_cvt_f32_f16(float& to, unsigned short from) {
  to = __builtin_bit_cast(_Float16, from);
}
inline void ptx_cvt_rn_f16_f32(unsigned short& to, float from) {
  to = __builtin_bit_cast(unsigned short, static_cast<_Float16>(from));
}
inline void ptx_cvt_rn_bf16_f32(unsigned short& to, float from) {
  const unsigned bits = __builtin_bit_cast(unsigned, from);
  const unsigned rest = bits & 0xffff;
  const bool up = rest > 0x8000 || (rest == 0x8000 && (bits & 0x10000) != 0);
  to = from != from ? 0x7fff : (bits >> 16) + (up ? 1 : 0);
}

template <class A, class B, class C, class D, class E>
EMULATOR_UNWATCHED void emulator_call(void (*kernel)(A, B, C, D, E), void** parameters) {
  kernel(*static_cast<A*>(parameters[0]), *static_cast<B*>(parameters[1]),
         *static_cast<C*>(parameters[2]), *static_cast<D*>(parameters[3]),
         *static_cast<E*>(parameters[4]));
}

// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
