// The kernels' platform on CUDA. Under NVRTC it includes no header, which keeps a compile short.
#pragma once

#if defined(__CUDACC__) && !defined(__CUDACC_RTC__)
#include <cassert>
#endif

#define LF_FN __device__ __forceinline__
#define LF_CONST static constexpr
#define LF_UNROLL _Pragma("unroll")
#define LF_NO_UNROLL _Pragma("unroll 1")
#define LF_MATH(name) ::name

// CUDA infers address spaces.
#define LF_THREAD
#define LF_SHARED
#define LF_GLOBAL
#define LF_CONSTANT const

#define LF_ENTRY(name, Kernel, C)                                         \
  extern "C" __global__ void __launch_bounds__(C::kThreads, C::kResident) \
      name(const Buffers<C> buffers, const Args<C> args) {                \
    __shared__ Kernel<C>::Shared shared;                                  \
    Kernel<C>::entry(buffers, args, shared, threadIdx.x, blockIdx.x);     \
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

template <class Mask, class T>
LF_FN T choose(Mask mask, T a, T b) {
  if (mask) return a;
  return b;
}

template <>
struct Hardware<float> {
  LF_CONST bool kPresent = true;

  // `exp` and `log1p` are as in `Elementary`, and err by a few units in the last place. The last
  // step of `exp` restores what the change to base 2 has rounded away.
  template <int kLift>
  static LF_FN float exp(float x) {
    x = max(x, -256.0F);
    float power;
    const float twos = multiply_add(x, 1.44269504F, float{kLift});
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(twos));
    return multiply_add(power, multiply_add(twos - kLift, -0.693147181F, x), power);
  }
  // lg2.approx errs by 2^-22 even where the log is near 0, so small x use the series of 2 atanh(z).
  static LF_FN float log1p(float x) {
    if (x < 0.5F) {
      const float z = __fdividef(x, x + 2);
      float series = 2.0F / 9;
      LF_UNROLL
      for (int k = 7; k > 0; k -= 2)
        series = multiply_add(series, z * z, 2 / static_cast<float>(k));
      return series * z;
    }
    float twos;
    asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(twos) : "f"(x + 1));
    return twos * 0.693147181F;
  }

  static LF_FN float max(float a, float b) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a >= b || a != a ? a : b;
#endif
  }
  static LF_FN float min(float a, float b) { return -max(-a, -b); }
};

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

// Both accesses need 16-byte alignment. Written in C++, they are sometimes split by the compiler.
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

struct alignas(16) SixteenBytes {
  Array<u32, 4> words;
};
LF_FN Array<u32, 4> load_16_shared(const void* from) {
  const SixteenBytes bytes = *static_cast<const SixteenBytes*>(from);
  return bytes.words;
}
LF_FN void store_16_shared(void* to, Array<u32, 4> words) {
  *static_cast<SixteenBytes*>(to) = SixteenBytes{words};
}

// Whether cp.async can copy this many bytes from global to shared memory, bypassing registers.
LF_FN constexpr bool copies_in_background(int bytes) {
#if __CUDA_ARCH__ >= 800
  return bytes >= 4;
#else
  return false;
#endif
}

// Starts an asynchronous copy of a size that `copies_in_background` allows.
template <int kBytes>
LF_FN void start_copy(void* to, const void* from) {
#if __CUDA_ARCH__ >= 800
  const auto target = __cvta_generic_to_shared(to);
  const auto source = __cvta_generic_to_global(from);
  if (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "l"(target), "l"(source));
  } else {
    constexpr int kSize = kBytes == 8 ? 8 : 4;
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;"
                 :
                 : "l"(target), "l"(source), "n"(kSize));
  }
#endif
}

// Waits for this thread's copies.
LF_FN void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" : : : "memory");
#endif
}

LF_FN void require_offsets(bool sound) {
  assert(sound && "offsets must rise from 0 to the length of dim");
}

// Every lane of the warp must call this, and every thread of the block `block_barrier`.
LF_FN u32 shuffle_word(u32 word, u32 lane) { return __shfl_sync(~0U, word, lane); }
LF_FN void block_barrier() { __syncthreads(); }

// These pass words between blocks. A volatile access would have system scope, not GPU scope.
LF_FN u64 load_relaxed(const u64* from) {
  u64 word;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];"
               : "=l"(word)
               : "l"(__cvta_generic_to_global(from)));
  return word;
}
LF_FN void store_relaxed(u64* to, u64 word) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;"
               :
               : "l"(__cvta_generic_to_global(to)), "l"(word));
}
// The last of `count` tickets sets the counter back to zero.
LF_FN u32 take_ticket(u32* counter, u32 count) { return atomicInc(counter, count - 1); }
// Called between two barriers, this makes the writes of blocks with earlier tickets visible.
LF_FN u32 take_fenced_ticket(u32* counter, u32 count) {
  __threadfence();
  const u32 ticket = take_ticket(counter, count);
  __threadfence();
  return ticket;
}
LF_FN bool any_lane(bool truth) { return __any_sync(~0U, truth ? 1 : 0) != 0; }
LF_FN void back_off() { __nanosleep(100); }

}  // namespace lanefold
