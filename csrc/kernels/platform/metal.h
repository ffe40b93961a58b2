// The kernels' platform on Apple GPUs, for Metal 3.1 and later.
#pragma once

// These pragmas override PYTORCH_MPS_FAST_MATH. Safe mode alone would still fuse multiply-adds.
#pragma METAL fp math_mode(safe)
#pragma METAL fp contract(off)
#pragma STDC FP_CONTRACT OFF

#include <metal_stdlib>

#define LF_FN inline __attribute__((always_inline))
#define LF_CONST static constant constexpr
#define LF_UNROLL _Pragma("clang loop unroll(full)")
#define LF_NO_UNROLL _Pragma("clang loop unroll(disable)")

#define LF_MATH(name) metal::precise::name

#define LF_THREAD thread
#define LF_SHARED threadgroup
#define LF_GLOBAL device
#define LF_CONSTANT constant

#define LF_PARAMETER(slot) device u8 *buffer##slot [[buffer(slot)]],
#define LF_ARGUMENT(slot) buffer##slot,

// Blocks lie along the grid's second axis. Threads are numbered by SIMD-group and lane, as Metal
// does not promise which threads of a threadgroup share a SIMD-group. LF_SLOTS lists the buffers.
#define LF_ENTRY(name, Kernel, C)                                                                 \
  static_assert(C::kSchedule != kSinglePass, "a threadgroup may not wait for another");           \
  static_assert(sizeof(Args<C>) <= 4096, "setBytes takes no more");                               \
  static_assert(sizeof(C::Input::Type) <= 8 && sizeof(C::First::Type) <= 8,                       \
                "Metal has no float64");                                                          \
  [[max_total_threads_per_threadgroup(C::kThreads)]] kernel void name(                            \
      LF_SLOTS(LF_PARAMETER) constant Args<C>& args [[buffer(30)]],                               \
      uint2 block [[threadgroup_position_in_grid]], uint warp [[simdgroup_index_in_threadgroup]], \
      uint lane [[thread_index_in_simdgroup]]) {                                                  \
    threadgroup Kernel<C>::Shared shared;                                                         \
    const Buffers<C> buffers = {LF_SLOTS(LF_ARGUMENT)};                                           \
    Kernel<C>::entry(buffers, args, shared, warp * kWarpSize + lane, block.y);                    \
  }

#include "monoids/vocabulary.h"

namespace lanefold {

// `as_type` takes no structs.
template <class To, class From>
LF_FN To bit_cast(From x) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast keeps the size");
  union {
    From from;
    To to;
  } both = {x};
  return both.to;
}

template <class To, class From>
LF_FN To convert(From x) {
  return static_cast<To>(x);
}

template <class V>
LF_FN V multiply_add(V a, V b, V c) {
  return metal::fma(a, b, c);
}

template <class V>
LF_FN V square_root(V x) {
  return metal::precise::sqrt(x);
}

template <class Mask, class T>
LF_FN T choose(Mask mask, T a, T b) {
  if (mask) return a;
  return b;
}

LF_FN float from_half(u16 bits) { return static_cast<float>(as_type<half>(bits)); }
LF_FN u16 to_half(float x) { return as_type<u16>(static_cast<half>(x)); }
LF_FN u16 to_bfloat16(float x) { return static_cast<u16>(bfloat16_bits(x)); }

// Both need 16-byte alignment.
LF_FN Array<u32, 4> load_16_bytes(device const void* from) {
  const uint4 words = *static_cast<device const uint4*>(from);
  return {{words.x, words.y, words.z, words.w}};
}
LF_FN void store_16_bytes(device void* to, Array<u32, 4> words) {
  *static_cast<device uint4*>(to) = uint4{words.at[0], words.at[1], words.at[2], words.at[3]};
}

LF_FN Array<u32, 4> load_16_shared(threadgroup const void* from) {
  const uint4 words = *static_cast<threadgroup const uint4*>(from);
  return {{words.x, words.y, words.z, words.w}};
}
LF_FN void store_16_shared(threadgroup void* to, Array<u32, 4> words) {
  *static_cast<threadgroup uint4*>(to) = uint4{words.at[0], words.at[1], words.at[2], words.at[3]};
}

// Every copy goes by way of registers.
LF_FN constexpr bool copies_in_background(int /*bytes*/) { return false; }
template <int kBytes>
LF_FN void start_copy(threadgroup void* /*to*/, device const void* /*from*/) {}
LF_FN void await_copies() {}

// Metal has no assert, so the host checks the offsets.
LF_FN void require_offsets(bool /*sound*/) {}

// Every lane of the SIMD-group must call this, and every thread of the threadgroup `block_barrier`.
LF_FN u32 shuffle_word(u32 word, u32 lane) {
  return metal::simd_shuffle(word, static_cast<u16>(lane));
}
LF_FN void block_barrier() { metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup); }

// Plain accesses do, as a total is read only by a later dispatch or by the thread that wrote it.
LF_FN u64 load_relaxed(device const u64* from) { return *from; }
LF_FN void store_relaxed(device u64* to, u64 word) { *to = word; }

// The single pass alone calls these, and `LF_ENTRY` refuses it.
LF_FN u32 take_ticket(device u32* /*counter*/, u32 /*count*/) { return 0; }
LF_FN u32 take_fenced_ticket(device u32* /*counter*/, u32 /*count*/) { return 0; }
LF_FN bool any_lane(bool truth) { return truth; }
LF_FN void back_off() {}

}  // namespace lanefold
