// The kernels' platform on CUDA. It includes no toolkit header, which keeps a compile short.
#pragma once

#define LF_FN __device__ __forceinline__
#define LF_CONST static constexpr
#define LF_UNROLL _Pragma("unroll")

// CUDA infers address spaces.
#define LF_THREAD
#define LF_SHARED
#define LF_GLOBAL
#define LF_CONSTANT const

#define LF_ENTRY(name, Kernel, C)                                                           \
  extern "C" __global__ void __launch_bounds__(C::kThreads, C::kResident)                   \
      name(const C::Input* input, C::First* first, C::Second* second, u64* scratch,         \
           const Arguments<C::kKeptRank, C::kAxisRank> args) {                              \
    __shared__ Kernel<C>::Shared shared;                                                    \
    Kernel<C>::run({input, first, second, scratch}, args, shared, threadIdx.x, blockIdx.x); \
  }

#include "monoids/vocabulary.h"

namespace lanefold {

template <class To, class From>
LF_FN To bit_cast(From x) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast keeps the size");
  To result;
  memcpy(&result, &x, sizeof(To));
  return result;
}

template <class To, class From>
LF_FN To convert(From x) {
  return static_cast<To>(x);
}

template <class V>
LF_FN V multiply_add(V a, V b, V c) {
  return sizeof(V) == 4 ? __fmaf_rn(a, b, c) : __fma_rn(a, b, c);
}

template <class V>
LF_FN V square_root(V x) {
  return sizeof(V) == 4 ? __fsqrt_rn(x) : __dsqrt_rn(x);
}

LF_FN float from_half(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

LF_FN u16 to_half(float x) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

LF_FN u16 to_bfloat16(float x) {
#if __CUDA_ARCH__ >= 800
  u16 bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  return bfloat16_bits(x);
#endif
}

// Both need 16-byte alignment. Left to itself, the compiler sometimes splits such an access.
LF_FN Array<u32, 4> load_16_bytes(const void* from) {
  Array<u32, 4> words;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "l"(__cvta_generic_to_global(from)));
  return words;
}
LF_FN void store_16_bytes(void* to, Array<u32, 4> words) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(__cvta_generic_to_global(to)), "r"(words.at[0]), "r"(words.at[1]),
                 "r"(words.at[2]), "r"(words.at[3]));
}

// Every lane of the warp must call this, and every thread of the block `block_barrier`.
LF_FN u32 shuffle_word(u32 word, u32 lane) { return __shfl_sync(~0U, word, lane); }
LF_FN void block_barrier() { __syncthreads(); }

// Between blocks. An aligned volatile access is relaxed and never torn.
LF_FN u64 load_relaxed(const u64* from) { return *static_cast<const volatile u64*>(from); }
LF_FN void store_relaxed(u64* to, u64 word) { *static_cast<volatile u64*>(to) = word; }
LF_FN u32 take_ticket(u64* counter) { return atomicAdd(reinterpret_cast<u32*>(counter), 1U); }
LF_FN void back_off() { __nanosleep(40); }

}  // namespace lanefold
