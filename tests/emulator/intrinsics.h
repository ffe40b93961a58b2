// Stand-ins for what NVRTC gives a kernel. The host compiler reads this ahead of the real source.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA's names
#pragma once

extern "C" {
unsigned emulator_thread();
unsigned emulator_block();
void emulator_barrier();
unsigned emulator_shuffle(unsigned mask, unsigned word, unsigned lane);
void emulator_wait();
void emulator_copy_16(void* to, const void* from);
void __tsan_volatile_write4(void* address);
}

// The machine swaps this section's contents whenever it turns to another block.
#define __shared__ static __attribute__((section("emulated_shared"), aligned(16)))
#define __device__
#define __global__ __attribute__((visibility("default")))
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __CUDA_ARCH__ 900
#define EMULATOR_UNWATCHED static __attribute__((no_sanitize("thread"), noinline))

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

// A copy is one 16-byte access, as on a GPU, however the host compiler would have split it.
struct uint4 {
  unsigned x, y, z, w;

  uint4(unsigned x, unsigned y, unsigned z, unsigned w) : x(x), y(y), z(z), w(w) {}
  uint4(const uint4& other) { emulator_copy_16(this, &other); }
  void operator=(const uint4& other) { emulator_copy_16(this, &other); }
} __attribute__((aligned(16)));
#define make_uint4 uint4

EMULATOR_UNWATCHED unsigned atomicAdd(unsigned* counter, unsigned step) {
  __tsan_volatile_write4(counter);
  return (*counter += step) - step;
}

// compiler.py turns each line of PTX into a call of the function named after its instruction.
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

extern "C" __attribute__((weak, visibility("hidden"))) char __start_emulated_shared[],
    __stop_emulated_shared[];

template <class A, class B, class C, class D, class E>
EMULATOR_UNWATCHED void emulator_call(void (*kernel)(A, B, C, D, E), void** parameters) {
  kernel(*static_cast<A*>(parameters[0]), *static_cast<B*>(parameters[1]),
         *static_cast<C*>(parameters[2]), *static_cast<D*>(parameters[3]),
         *static_cast<E*>(parameters[4]));
}

// compiler.py puts this after the source. The layout is that of `emulator::Kernel`.
#define EMULATOR_EXPORT(name)                                                      \
  extern "C" __global__ const struct {                                             \
    void (*call)(void**);                                                          \
    char* shared_begin;                                                            \
    char* shared_end;                                                              \
  } emulated_##name = {[](void** parameters) { emulator_call(name, parameters); }, \
                       __start_emulated_shared, __stop_emulated_shared};
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
