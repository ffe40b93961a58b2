// The few operations that the compiler's vector extensions lack, or compile poorly.
#pragma once

#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

#include "cpu/simd/vector.h"
#include "monoids/extreme.h"
#include "monoids/twofold.h"

#if defined(__AVX512F__)
#define LF_MM(name) _mm512_##name
#elif defined(__AVX2__)
#define LF_MM(name) _mm256_##name
#elif defined(__x86_64__)
#define LF_MM(name) _mm_##name
#endif

namespace lanefold {

template <class V>
LF_FN V multiply_add(V a, V b, V c) {
#ifdef __FMA__
  if constexpr (sizeof(a[0]) == 4) return LF_MM(fmadd_ps)(a, b, c);
  if constexpr (sizeof(a[0]) == 8) return LF_MM(fmadd_pd)(a, b, c);
#elif defined(__aarch64__)
  if constexpr (sizeof(a[0]) == 4) return vfmaq_f32(c, a, b);
  if constexpr (sizeof(a[0]) == 8) return vfmaq_f64(c, a, b);
#else
  return a * b + c;
#endif
}

template <class V>
LF_FN V product_error(V a, V b, V product) {
#if defined(__FMA__) || defined(__aarch64__)
  return multiply_add(a, b, -product);
#else
  // Halves of 26 bits multiply exactly (Dekker).
  const auto upper = [](V x) { return x * 0x1.0000002p27 - (x * 0x1.0000002p27 - x); };
  const V a_rest = a - upper(a);
  const V b_rest = b - upper(b);
  return upper(a) * upper(b) - product + upper(a) * b_rest + a_rest * upper(b) + a_rest * b_rest;
#endif
}

template <class V>
LF_FN V square_root(V x) {
#ifdef __x86_64__
  if constexpr (sizeof(x[0]) == 4) return LF_MM(sqrt_ps)(x);
  if constexpr (sizeof(x[0]) == 8) return LF_MM(sqrt_pd)(x);
#else
  if constexpr (sizeof(x[0]) == 4) return vsqrtq_f32(x);
  if constexpr (sizeof(x[0]) == 8) return vsqrtq_f64(x);
#endif
}

#ifdef __x86_64__
// These instructions give b if either is NaN.
template <class V>
  requires(sizeof(V) == cpu::LF_ISA::kVectorBytes && Number<V>::kFloating)
struct Compare<V, false> {
  static LF_FN V max(V a, V b) {
    if constexpr (sizeof(a[0]) == 4) return a == a ? LF_MM(max_ps)(a, b) : a;
    if constexpr (sizeof(a[0]) == 8) return a == a ? LF_MM(max_pd)(a, b) : a;
  }
  static LF_FN V min(V a, V b) {
    if constexpr (sizeof(a[0]) == 4) return a == a ? LF_MM(min_ps)(a, b) : a;
    if constexpr (sizeof(a[0]) == 8) return a == a ? LF_MM(min_pd)(a, b) : a;
  }
};
#endif

}  // namespace lanefold

namespace lanefold::cpu::LF_ISA {

// The type that integer intrinsics take for a vector of this many bytes.
template <int kBytes>
using Register = Vector<long long, (kBytes < 16 ? 16 : kBytes) / 8>;  // NOLINT(google-runtime-int)

template <class V>
LF_FN auto to_register(V x) {
  if constexpr (sizeof(V) < 16) {
    return Register<16>{bit_cast<Either<sizeof(V) == 8, i64, Either<sizeof(V) == 4, u32, u16>>>(x)};
  } else {
    return bit_cast<Register<sizeof(V)>>(x);
  }
}

// GCC 12 crashes on a masked widening of 8 bytes that it has folded into their load.
template <class V>
LF_FN auto in_register(V x) {
#ifdef __AVX512F__
  if constexpr (sizeof(V) < 16) {
    auto bits = to_register(x);
    asm("" : "+v"(bits));
    return bits;
  }
#endif
  return to_register(x);
}

template <class V, class R>
LF_FN V from_register(R x) {
  if constexpr (sizeof(V) < 16) {
    using Word = Either<sizeof(V) == 8, i64, Either<sizeof(V) == 4, u32, u16>>;
    return bit_cast<V>(bit_cast<Vector<Word, 16 / sizeof(Word)>>(x)[0]);
  } else {
    return bit_cast<V>(x);
  }
}

// Copies fewer than 2 x kStep bytes in at most two overlapping moves.
template <int kStep>
LF_FN void copy_few(void* to, const void* from, int bytes) {
  if (bytes >= 2 * kStep) __builtin_unreachable();
  if (bytes >= kStep) {
    const int last = bytes - kStep;
    std::memcpy(to, from, kStep);
    std::memcpy(static_cast<char*>(to) + last, static_cast<const char*>(from) + last, kStep);
  } else if constexpr (kStep > 1) {
    copy_few<kStep / 2>(to, from, bytes);
  }
}

// Loads the first `count` lanes, fewer than all, and zeros the rest. It reads no other memory.
template <class V>
LF_FN V load_lanes(const void* from, int count) {
  const int bytes = count * static_cast<int>(sizeof(V{}[0]));
#if defined(__AVX512F__)
  const u64 mask = (u64{1} << bytes) - 1;
  if constexpr (sizeof(V) == 64) return from_register<V>(_mm512_maskz_loadu_epi8(mask, from));
  if constexpr (sizeof(V) == 32) return from_register<V>(_mm256_maskz_loadu_epi8(mask, from));
  if constexpr (sizeof(V) <= 16) return from_register<V>(_mm_maskz_loadu_epi8(mask, from));
#else
#if defined(__AVX2__)
  if constexpr (sizeof(V{}[0]) >= 4) {
    const auto mask = to_register(lane_numbers<Bits<V>>() < count);
    const auto* words = static_cast<const int*>(from);
    if constexpr (sizeof(V) == 32) return from_register<V>(_mm256_maskload_epi32(words, mask));
    if constexpr (sizeof(V) == 16) return from_register<V>(_mm_maskload_epi32(words, mask));
  }
#endif
  V result{};
  copy_few<sizeof(V) / 2>(&result, from, bytes);
  return result;
#endif
}

template <class V>
LF_FN void store_lanes(void* to, V x, int count) {
  const int bytes = count * static_cast<int>(sizeof(x[0]));
#if defined(__AVX512F__)
  const u64 mask = (u64{1} << bytes) - 1;
  if constexpr (sizeof(V) == 64) _mm512_mask_storeu_epi8(to, mask, to_register(x));
  if constexpr (sizeof(V) == 32) _mm256_mask_storeu_epi8(to, mask, to_register(x));
  if constexpr (sizeof(V) <= 16) _mm_mask_storeu_epi8(to, mask, to_register(x));
#else
  copy_few<sizeof(V) / 2>(to, &x, bytes);
#endif
}

// As `convert`, where the result has wider lanes and fills a register.
template <class To, class From>
LF_FN To widen(From x) {
#ifdef __AVX2__
  using T = Scalar<From>;
  if constexpr (std::is_same_v<T, float> && sizeof(To) > sizeof(From)) return LF_MM(cvtps_pd)(x);
#define LF_WIDEN(type, bits, name)                                             \
  if constexpr (std::is_same_v<T, type> && 8 * sizeof(Scalar<To>) == (bits)) { \
    return bit_cast<To>(LF_MM(name##bits)(in_register(x)));                    \
  }
  LF_WIDEN(u8, 32, cvtepu8_epi)
  LF_WIDEN(u8, 64, cvtepu8_epi)
  LF_WIDEN(i8, 32, cvtepi8_epi)
  LF_WIDEN(i8, 64, cvtepi8_epi)
  LF_WIDEN(u16, 32, cvtepu16_epi)
  LF_WIDEN(i16, 32, cvtepi16_epi)
  LF_WIDEN(i16, 64, cvtepi16_epi)
  LF_WIDEN(i32, 64, cvtepi32_epi)
#undef LF_WIDEN
#endif
  return convert<To>(x);
}

using Floats = Vector<float>;
using Halves = Vector<u16, kLanes<Floats>>;

LF_FN Floats from_half(Halves x) {
#if defined(__AVX2__)
  return LF_MM(cvtph_ps)(to_register(x));
#elif defined(__aarch64__)
  return vcvt_f32_f16(bit_cast<float16x4_t>(x));
#else
  // Moving the exponent by a multiplication takes care of subnormals.
  const Vector<u32> bits = convert<Vector<u32>>(x);
  const Vector<u32> size = (bits & 0x7fff) << 13;
  const Vector<u32> finite = bit_cast<Vector<u32>>(bit_cast<Floats>(size) * 0x1p112F);
  return bit_cast<Floats>((size >= 0x0f800000 ? size | 0x7f800000 : finite) | (bits >> 15) << 31);
#endif
}

LF_FN Halves to_half(Floats x) {
#if defined(__AVX2__)
  return bit_cast<Halves>(LF_MM(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  return bit_cast<Halves>(vcvt_f16_f32(x));
#else
  // Adding 2^13 times the value's binade rounds it to 11 bits, and leaves those in the low bits.
  const Vector<u32> bits = bit_cast<Vector<u32>>(x);
  const Floats size = smaller(bit_cast<Floats>(bits & 0x7fffffff), splat<Floats>(0x1p16F));
  const Floats step = larger(binade(size), splat<Floats>(0x1p-14F)) * 0x1p13F;
  const Vector<u32> base = bit_cast<Vector<u32>>(step);
  const Vector<u32> rounded =
      bit_cast<Vector<u32>>(size + step) - base + (((base >> 23) - 126) << 10);
  return convert<Halves>((x == x ? rounded : splat<Vector<u32>>(0x7e00)) | (bits >> 31) << 15);
#endif
}

}  // namespace lanefold::cpu::LF_ISA

namespace lanefold {

template <class Mask>
LF_FN bool all_lanes(Mask mask) {
  const auto bits = cpu::LF_ISA::to_register(mask);
#if defined(__AVX512F__)
  return _mm512_testn_epi32_mask(bits, bits) == 0;
#elif defined(__x86_64__)
  return LF_MM(movemask_epi8)(bits) == static_cast<int>((u64{1} << sizeof(Mask)) - 1);
#else
  return (bits[0] & bits[1]) == -1;
#endif
}

}  // namespace lanefold
