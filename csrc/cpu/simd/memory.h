// Loads and stores that convert between a stored type and the lanes that compute with it.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/intrinsics.h"

namespace lanefold::cpu::LF_ISA {

// A count of lanes that is known at compile time to be the whole vector.
struct Whole {};

LF_FN Whole twice(Whole all) { return all; }
LF_FN int twice(int count) { return 2 * count; }

// Calls `visit(offset, count)` for each vector in `width` elements. `count` is `Whole`, or an int
// for a partial vector at the end.
template <int kStep, class Visitor>
void for_each_vector(i64 width, Visitor visit) {
  i64 offset = 0;
  for (; offset + kStep <= width; offset += kStep) visit(offset, Whole{});
  if (offset < width) visit(offset, static_cast<int>(width - offset));
}

template <class T>
LF_FN T* row_of(const Plane& plane, i64 layer, i64 row) {
  return reinterpret_cast<T*>(plane.data) + layer * plane.layer_pitch + row * plane.pitch;
}

// A loop with much arithmetic has too few loads in flight to keep memory busy by itself.
inline constexpr int kCacheLine = 64;
inline constexpr int kPrefetchBytes = 2048;

// Prefetches the kBytes that lie `ahead` bytes past `next`.
template <int kBytes>
LF_FN void prefetch(const void* next, i64 ahead = kPrefetchBytes) {
  LF_UNROLL
  for (int offset = 0; offset < kBytes; offset += kCacheLine) {
    __builtin_prefetch(static_cast<const char*>(next) + ahead + offset);
  }
  asm volatile("");  // or GCC finds that a caller has no effect, and drops the call
}

// How many bytes ahead to prefetch in columns that are swept `rows` at a time. A long row
// prefetches further along itself. A short row, or the end of a long one, looks to a later sweep.
template <class T>
class Lookahead {
 public:
  Lookahead(const Tile& tile, int rows, i64 way = 1) {
    constexpr i64 kSize = sizeof(T);
    const i64 row_bytes = tile.width * kSize;
    const i64 next_sweep = rows * tile.plane[kInput].pitch * kSize * way;
    along_ = onward_ = kPrefetchBytes / (tile.rows <= 4 ? 1 : 4);
    if (tile.rows <= rows) return;
    if (row_bytes > kPrefetchBytes) {
      turn_ = tile.width - along_ / kSize;
      onward_ += next_sweep - row_bytes;
    } else {
      onward_ = (2 * kPrefetchBytes / (row_bytes * rows) + 1) * next_sweep;
    }
  }

  i64 from(i64 column) const { return column < turn_ ? along_ : onward_; }

 private:
  i64 turn_ = 0;
  i64 along_;
  i64 onward_;
};

template <class T, int N>
using Stored = Vector<Either<std::is_class_v<T>, Either<sizeof(T) == 1, u8, u16>, T>, N>;

template <class V, class T, class Count>
LF_FN V load(const T* from, Count count) {
  Stored<T, kLanes<V>> raw;
  if constexpr (std::is_same_v<Count, Whole>) {
    std::memcpy(&raw, from, sizeof(raw));
  } else {
    raw = load_lanes<decltype(raw)>(from, count);
  }

  if constexpr (std::is_same_v<T, f16>) {
    return from_half(raw);
  } else if constexpr (std::is_same_v<T, bf16>) {
    return bit_cast<V>(widen<Vector<u32>>(raw) << 16);
  } else if constexpr (std::is_same_v<T, boolean>) {
    return smaller(widen<V>(raw), splat<V>(1));  // torch takes any byte but zero as true
  } else {
    return widen<V>(raw);
  }
}

template <class T, class V, class Count>
LF_FN void store(T* to, V x, Count count);

// Stores `count` lanes of two vectors.
template <class T, class V, class Count>
LF_FN void store_two(T* to, V low, V high, Count count) {
  if constexpr (std::is_same_v<Count, Whole>) {
    store(to, low, count);
    store(to + kLanes<V>, high, count);
  } else if (count < kLanes<V>) {
    store(to, low, count);
  } else {
    store(to, low, Whole{});
    store(to + kLanes<V>, high, count - kLanes<V>);
  }
}

template <class T, class V, class Count>
LF_FN void store(T* to, V x, Count count) {
  constexpr int kCount = kLanes<V>;
  constexpr bool kWhole = std::is_same_v<Count, Whole>;
  if constexpr (sizeof(T) > sizeof(x[0])) {
    const auto low = widen<Vector<T>>(shuffle<Every<0, 1>, kCount / 2>(x, x));
    const auto high = widen<Vector<T>>(shuffle<Every<kCount / 2, 1>, kCount / 2>(x, x));
    store_two(to, low, high, count);
  } else {
    Stored<T, kCount> raw;
    if constexpr (std::is_same_v<T, f16>) {
      raw = to_half(x);
    } else if constexpr (std::is_same_v<T, bf16>) {
      raw = convert<decltype(raw)>(bfloat16_bits(x));
    } else {
      raw = convert<decltype(raw)>(x);
    }
    if constexpr (kWhole) {
      std::memcpy(to, &raw, sizeof(raw));
    } else {
      store_lanes(to, raw, count);
    }
  }
}

// Pairs lie side by side in memory, and part by part in registers.
template <class V, class T, class Count>
LF_FN V load(const Pair<T>* from, Count count) {
  constexpr int kCount = kLanes<V>;
  const T* parts = &from->x;
  Part<V> low;
  Part<V> high{};
  if constexpr (std::is_same_v<Count, Whole>) {
    low = load<Part<V>>(parts, count);
    high = load<Part<V>>(parts + kCount, count);
  } else if (2 * count < kCount) {
    low = load<Part<V>>(parts, 2 * count);
  } else {
    low = load<Part<V>>(parts, Whole{});
    high = load<Part<V>>(parts + kCount, 2 * count - kCount);
  }
  return {shuffle<Every<0, 2>, kCount>(low, high), shuffle<Every<1, 2>, kCount>(low, high)};
}

// A row of a plane, which may be one element that is broadcast.
template <class T>
struct Source {
  const T* data;
  bool repeats;

  template <class V, class Count>
  LF_FN V load(i64 offset, Count count) const {
    if (!repeats) [[likely]]
      return LF_ISA::load<V>(data + offset, count);
    if constexpr (std::is_arithmetic_v<T>) {
      return splat<V>(*data);
    } else {
      return permute_fields(LF_ISA::load<V>(data, 1), Bits<V>{});
    }
  }
};

template <class T>
LF_FN Source<T> source_of(const Plane& plane, i64 layer, i64 row) {
  return {row_of<T>(plane, layer, row), plane.repeats};
}

template <int kCount, int kFrom>
struct Interleaved {
  constexpr int operator()(int lane) const { return kFrom + lane / 2 + lane % 2 * kCount; }
};

template <class T, class V, class Count>
LF_FN void store(Pair<T>* to, Pair<V> pair, Count count) {
  constexpr int kCount = kLanes<V>;
  store_two(&to->x, shuffle<Interleaved<kCount, 0>, kCount>(pair.x, pair.y),
            shuffle<Interleaved<kCount, kCount / 2>, kCount>(pair.x, pair.y), twice(count));
}

}  // namespace lanefold::cpu::LF_ISA
