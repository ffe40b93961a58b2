// Packs: adjacent elements that move as one access of up to 16 bytes, and the casts on their way.
#pragma once

#include "monoids/vocabulary.h"

namespace lanefold {

// Converts between an element's stored bits and its value. `encode` casts as torch does.
template <class T, bool kFloating = Number<Held<T>>::kFloating>
struct Codec {
  static LF_FN Held<T> decode(u64 bits) { return static_cast<T>(bits); }
  // A byte goes by way of int64, so that negative floats wrap.
  template <class X>
  static LF_FN u64 encode(X x) {
    return static_cast<u64>(static_cast<Either<Same<T, u8>::kValue, i64, Held<T>>>(x));
  }
};
template <class T>
struct Codec<T, true> {
  static LF_FN T decode(u64 bits) { return bit_cast<T>(static_cast<Bits<T>>(bits)); }
  template <class X>
  static LF_FN u64 encode(X x) {
    return static_cast<u64>(bit_cast<Bits<T>>(static_cast<T>(x)));
  }
};
template <>
struct Codec<boolean> {
  static LF_FN i32 decode(u64 bits) { return static_cast<u8>(bits) != 0 ? 1 : 0; }
  template <class X>
  static LF_FN u64 encode(X x) {
    return x != 0 ? 1 : 0;
  }
};
template <>
struct Codec<f16> {
  static LF_FN float decode(u64 bits) { return from_half(static_cast<u16>(bits)); }
  template <class X>
  static LF_FN u64 encode(X x) {
    return to_half(static_cast<float>(x));
  }
};
template <>
struct Codec<bf16> {
  static LF_FN float decode(u64 bits) { return bit_cast<float>(static_cast<u32>(bits) << 16); }
  template <class X>
  static LF_FN u64 encode(X x) {
    return to_bfloat16(static_cast<float>(x));
  }
};

LF_FN Array<u32, 4> words_of(u64 low, u64 high = 0) {
  return {{static_cast<u32>(low), static_cast<u32>(low >> 32), static_cast<u32>(high),
           static_cast<u32>(high >> 32)}};
}
LF_FN u64 low_bits(Array<u32, 4> words) { return u64{words.at[1]} << 32 | words.at[0]; }

// One aligned access. Fewer than 16 bytes use the low words.
template <int kBytes>
struct Transfer {
  using Word = Either<kBytes == 8, u64, Either<kBytes == 4, u32, Either<kBytes == 2, u16, u8>>>;
  static LF_FN Array<u32, 4> load(LF_GLOBAL const void* from) {
    return words_of(*static_cast<LF_GLOBAL const Word*>(from));
  }
  static LF_FN void store(LF_GLOBAL void* to, Array<u32, 4> words) {
    *static_cast<LF_GLOBAL Word*>(to) = static_cast<Word>(low_bits(words));
  }
};
template <>
struct Transfer<16> {
  static LF_FN Array<u32, 4> load(LF_GLOBAL const void* from) { return load_16_bytes(from); }
  static LF_FN void store(LF_GLOBAL void* to, Array<u32, 4> words) { store_16_bytes(to, words); }
};

// One aligned access to shared memory.
template <int kBytes>
struct SharedTransfer {
  using Word = typename Transfer<kBytes>::Word;
  static LF_FN Array<u32, 4> load(LF_SHARED const void* from) {
    return words_of(*static_cast<LF_SHARED const Word*>(from));
  }
  static LF_FN void store(LF_SHARED void* to, Array<u32, 4> words) {
    *static_cast<LF_SHARED Word*>(to) = static_cast<Word>(low_bits(words));
  }
};
template <>
struct SharedTransfer<16> {
  static LF_FN Array<u32, 4> load(LF_SHARED const void* from) { return load_16_shared(from); }
  static LF_FN void store(LF_SHARED void* to, Array<u32, 4> words) { store_16_shared(to, words); }
};

// N elements of T, as 32-bit words so that they stay in registers.
template <class T, int N>
struct Pack {
  LF_CONST int kSize = sizeof(T);
  Array<u32, 4> words;

  // Element k's bits, and above them whatever follows it in its word.
  static LF_FN u64 get(Pack pack, int k) {
    const u32 low = pack.words.at[k * kSize / 4] >> (k * kSize % 4 * 8);
    return kSize == 8 ? u64{pack.words.at[(2 * k + 1) % 4]} << 32 | low : low;
  }

  // Fills element k, which must still be zero.
  static LF_FN Pack set(Pack pack, int k, u64 bits) {
    const u32 mask = kSize < 4 ? (1U << (kSize % 4 * 8)) - 1 : ~0U;
    pack.words.at[k * kSize / 4] |= (static_cast<u32>(bits) & mask) << (k * kSize % 4 * 8);
    if (kSize == 8) pack.words.at[(2 * k + 1) % 4] = static_cast<u32>(bits >> 32);
    return pack;
  }

  static LF_FN Pack load(LF_GLOBAL const T* from) { return {Transfer<N * kSize>::load(from)}; }
  static LF_FN void store(LF_GLOBAL T* to, Pack pack) {
    Transfer<N * kSize>::store(to, pack.words);
  }

  static LF_FN Pack load_shared(LF_SHARED const T* from) {
    return {SharedTransfer<N * kSize>::load(from)};
  }
  static LF_FN void store_shared(LF_SHARED T* to, Pack pack) {
    SharedTransfer<N * kSize>::store(to, pack.words);
  }

  // Starts a copy to shared memory, which is complete after the next `await_copies`.
  static LF_FN void copy(LF_SHARED T* to, LF_GLOBAL const T* from) {
    if (copies_in_background(N * kSize)) return start_copy<N * kSize>(to, from);
    store_shared(to, load(from));
  }

  static LF_FN Pack gather(LF_GLOBAL const T* from, i64 stride) {
    if (N == 1) return load(from);
    Pack pack{};
    LF_UNROLL
    for (int k = 0; k < N; ++k) {
      pack = set(pack, k, Pack<T, 1>::get(Pack<T, 1>::load(from + k * stride), 0));
    }
    return pack;
  }
};

// Element k of a pack, cast to Element and then to Value.
template <class Element, class Value, class T, int N>
LF_FN Value element_of(Pack<T, N> pack, int k) {
  const Held<T> x = Codec<T>::decode(Pack<T, N>::get(pack, k));
  if (Same<T, Element>::kValue) return static_cast<Value>(x);
  return static_cast<Value>(Codec<Element>::decode(Codec<Element>::encode(x)));
}
template <class Element, class Value, class T, int N>
LF_FN Pair<Part<Value>> parts_of(Pack<Pair<T>, N> pack, int k) {
  const Pack<T, 2 * N> parts{pack.words};
  return {element_of<Part<Element>, Part<Value>>(parts, 2 * k),
          element_of<Part<Element>, Part<Value>>(parts, 2 * k + 1)};
}

// A complex element is cast to a single number only as a bool, which is true if either part is.
template <class V>
LF_FN Pair<V> as_value(Pair<V> parts, Pair<V> /*type*/) {
  return parts;
}
template <class V>
LF_FN V as_value(Pair<V> truths, V /*type*/) {
  return truths.x | truths.y;
}

template <class Element, class Value, class T, int N>
LF_FN Value element_of(Pack<Pair<T>, N> pack, int k) {
  return as_value(parts_of<Element, Value>(pack, k), Value{});
}

// Casts values to T and packs them.
template <class T>
struct Encoder {
  template <class X, int N>
  static LF_FN Pack<T, N> pack(Array<X, N> values) {
    Pack<T, N> pack{};
    LF_UNROLL
    for (int k = 0; k < N; ++k) pack = Pack<T, N>::set(pack, k, Codec<T>::encode(values.at[k]));
    return pack;
  }
};
template <class T>
struct Encoder<Pair<T>> {
  template <class X, int N>
  static LF_FN Pack<Pair<T>, N> pack(Array<Pair<X>, N> values) {
    return {Encoder<T>::pack(bit_cast<Array<X, 2 * N>>(values)).words};
  }
};

template <class T, int N, class X>
LF_FN void store_values(LF_GLOBAL T* to, Array<X, N> values) {
  Pack<T, N>::store(to, Encoder<T>::pack(values));
}

}  // namespace lanefold
