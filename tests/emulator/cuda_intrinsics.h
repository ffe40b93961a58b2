// Stand-ins for what NVRTC gives a kernel. The host compiler reads this ahead of the real source.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA's names
#pragma once

#include "kernel_side.h"

#define __shared__ EMULATOR_SHARED
#define __device__
#define __global__ __attribute__((visibility("default")))
#define __forceinline__ inline  // Forced inlining only slows the host compiler.
#define __launch_bounds__(...)
#define __CUDA_ARCH__ 900
#define __CUDACC_RTC__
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
#define __fdividef(a, b) ((a) / (b))
#define __fsqrt_rn __builtin_sqrtf
#define __dsqrt_rn __builtin_sqrt

#define EMULATOR_MATH(name)                                                                 \
  template <class T, class... Rest>                                                         \
  T name(T x, Rest... rest) {                                                               \
    return sizeof(T) == 4 ? __builtin_##name##f(x, rest...) : __builtin_##name(x, rest...); \
  }
EMULATOR_MATH(sin)
EMULATOR_MATH(cos)
EMULATOR_MATH(atan2)
EMULATOR_MATH(fmod)

#define __cvta_generic_to_global(address) (address)
#define __cvta_generic_to_shared(address) (address)
#define assert(condition) emulator_assert(condition, #condition)

EMULATOR_UNWATCHED unsigned atomicInc(unsigned* counter, unsigned last) {
  __tsan_volatile_write4(counter);
  const unsigned before = *counter;
  *counter = before >= last ? 0 : before + 1;
  return before;
}
inline void __threadfence() {}

inline int __any_sync(unsigned mask, int truth) {
  for (unsigned step = 1; step < 32; step *= 2) {
    truth |= static_cast<int>(emulator_shuffle(mask, truth, emulator_thread() ^ step));
  }
  return truth;
}

// translate.py turns each line of PTX into a call of the function named after its instruction.

inline void ptx_ld_global_v4_u32(unsigned& x, unsigned& y, unsigned& z, unsigned& w,
                                 const void* from) {
  unsigned words[4];
  emulator_access_16(from, false);
  emulator_copy(words, from, 16);
  x = words[0], y = words[1], z = words[2], w = words[3];
}
inline void ptx_st_global_v4_u32(void* to, unsigned x, unsigned y, unsigned z, unsigned w) {
  const unsigned words[4] = {x, y, z, w};
  emulator_access_16(to, true);
  emulator_copy(to, words, 16);
}
inline void ptx_ld_relaxed_gpu_global_u64(unsigned long& word, const volatile unsigned long* from) {
  word = *from;
}
inline void ptx_st_relaxed_gpu_global_u64(volatile unsigned long* to, unsigned long word) {
  *to = word;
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

inline void ptx_ex2_approx_ftz_f32(float& to, float from) {
  to = from < -126 ? 0 : __builtin_exp2f(from);
}
inline void ptx_lg2_approx_ftz_f32(float& to, float from) { to = __builtin_log2f(from); }
inline void ptx_max_NaN_f32(float& to, float a, float b) {
  to = a != a || b != b ? a + b : a > b || (a == b && __builtin_signbit(b)) ? a : b;
}
inline void ptx_cp_async_cg_shared_global(void* to, const void* from) {
  emulator_start_copy(to, from, 16);
}
inline void ptx_cp_async_ca_shared_global(void* to, const void* from, int bytes) {
  emulator_start_copy(to, from, bytes);
}
inline void ptx_cp_async_wait_all() { emulator_await_copies(); }

template <class Buffers, class Args>
EMULATOR_UNWATCHED void emulator_call(void (*kernel)(Buffers, Args), void** parameters) {
  kernel(*static_cast<Buffers*>(parameters[0]), *static_cast<Args*>(parameters[1]));
}

// A test's own kernel takes the buffers in order: a pointer is one, and a number lies in one. Only
// scratch is an `unsigned long*`.
template <class T>
struct EmulatorArgument {
  EMULATOR_UNWATCHED T of(void* const* buffers, int k) { return *static_cast<T*>(buffers[k]); }
};
template <class T>
struct EmulatorArgument<T*> {
  EMULATOR_UNWATCHED T* of(void* const* buffers, int k) {
    return static_cast<T*>(buffers[__is_same(T, unsigned long) ? 9 : k]);
  }
};

template <class... X>
EMULATOR_UNWATCHED void emulator_call(void (*kernel)(X...), void** parameters) {
  struct InOrder {
    explicit InOrder(void (*kernel)(X...), X... arguments) { kernel(arguments...); }
  };
  int k = 0;
  const InOrder call{kernel,
                     EmulatorArgument<X>::of(static_cast<void* const*>(parameters[0]), k++)...};
}

// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
