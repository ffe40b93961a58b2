// Copies between layouts, a tile of vectors at a time. Taking the even lanes of a tile and then the
// odd ones rotates the bits of each element's index, so log2(n) such steps swap rows of n for
// columns.
#include <algorithm>
#include <bit>

#include "cpu/simd/memory.h"

namespace lanefold::cpu::LF_ISA {
namespace {

template <class T>
struct Transposer {
  static constexpr int kWidth = std::min<int>(16, kVectorBytes / sizeof(T));
  using V = Vector<T, kWidth>;

  static V load_before(const T* end, const T* from) {
    if (end - from >= kWidth) [[likely]]
      return load<V>(from, Whole{});
    return from < end ? load<V>(from, static_cast<int>(end - from)) : V{};
  }

  static void store_some(T* to, V x, i64 count) {
    count >= kWidth ? store(to, x, Whole{}) : store(to, x, static_cast<int>(count));
  }

  // Transposes rows of up to kSpan elements, and writes the columns whose bit is set in `wanted`.
  // Unless a row takes a whole vector, `pitch` must be at most kSpan.
  template <int kSpan>
  static void split(T* to, i64 to_pitch, const T* from, i64 pitch, i64 rows, u32 wanted) {
    constexpr int kRowsInVector = kWidth / kSpan;
    const Bits<V> lane = lane_numbers<Bits<V>>();
    const Bits<V> spread = lane / kSpan * splat<Bits<V>>(pitch) + lane % kSpan;
    // Rows that lie far apart are each a stream of their own.
    const i64 ahead =
        pitch * i64{sizeof(T)} < kPrefetchBytes / 4 ? 2 * kPrefetchBytes : 2 * kCacheLine;
    const T* const end = from + (rows - 1) * pitch + std::bit_width(wanted);
    for (i64 row = 0; row < rows; row += kWidth) {
      Array<V, kSpan> tile;
      LF_UNROLL
      for (int k = 0; k < kSpan; ++k) {
        const T* next = from + (row + k * kRowsInVector) * pitch;
        prefetch<1>(next, ahead);
        tile.at[k] = load_before(end, next);
        if (kSpan < kWidth && pitch != kSpan) tile.at[k] = permute(tile.at[k], spread);
      }
      LF_UNROLL
      for (int step = 0; step < std::countr_zero(unsigned{kSpan}); ++step) {
        const Array<V, kSpan> old = tile;
        LF_UNROLL
        for (int k = 0; k < kSpan / 2; ++k) {
          tile.at[k] = shuffle<Every<0, 2>, kWidth>(old.at[2 * k], old.at[2 * k + 1]);
          tile.at[k + kSpan / 2] = shuffle<Every<1, 2>, kWidth>(old.at[2 * k], old.at[2 * k + 1]);
        }
      }
      T* column = to + row;
      LF_UNROLL
      for (int k = 0; k < kSpan; ++k) {
        if ((wanted >> k & 1) == 0) continue;
        store_some(column, tile.at[k], rows - row);
        column += to_pitch;
      }
    }
  }

  // The inverse of `split`: `width` columns become rows that have no gap between them.
  template <int kSpan>
  static void join(T* to, const T* from, i64 from_pitch, i64 rows, int width) {
    const int filled = kWidth / kSpan * width;
    Bits<V> close{};
    for (int lane = 0; lane < filled; ++lane) close[lane] = lane / width * kSpan + lane % width;
    const T* const end = to + rows * width;
    for (i64 row = 0; row < rows; row += kWidth) {
      Array<V, kSpan> tile;
      LF_UNROLL
      for (int k = 0; k < kSpan; ++k) {
        const T* column = from + std::min(k, width - 1) * from_pitch;
        tile.at[k] = load_before(column + rows, column + row);
      }
      LF_UNROLL
      for (int step = 0; step < std::countr_zero(unsigned{kSpan}); ++step) {
        const Array<V, kSpan> old = tile;
        LF_UNROLL
        for (int k = 0; k < kSpan / 2; ++k) {
          tile.at[2 * k] =
              shuffle<Interleaved<kWidth, 0>, kWidth>(old.at[k], old.at[k + kSpan / 2]);
          tile.at[2 * k + 1] =
              shuffle<Interleaved<kWidth, kWidth / 2>, kWidth>(old.at[k], old.at[k + kSpan / 2]);
        }
      }
      // Each store's spare lanes are overwritten by the next.
      LF_UNROLL
      for (int k = 0; k < kSpan; ++k, to += filled) {
        prefetch<1>(to, 2 * kPrefetchBytes);
        if (to < end)
          store_some(to, width == kSpan ? tile.at[k] : permute(tile.at[k], close), end - to);
      }
    }
  }

  // Calls `visit.operator()<n>()` with `least` rounded up to a power of two, at most kWidth.
  template <int kSpan = 2>
  static void with_span(i64 least, auto visit) {
    if constexpr (kSpan < kWidth) {
      if (least > kSpan) return with_span<2 * kSpan>(least, visit);
    }
    visit.template operator()<kSpan>();
  }

  static void copy(Window target, Window source, i64 rows, i64 width) {
    T* to = reinterpret_cast<T*>(target.data);
    const T* from = reinterpret_cast<const T*>(source.data);
    if (source.row_stride == 1 && target.row_stride == width && width <= kWidth) {
      return with_span(width, [&]<int kSpan>() {
        join<kSpan>(to, from, source.step, rows, static_cast<int>(width));
      });
    }
    const i64 at_once = (kWidth - 1) / source.row_stride + 1;
    for (i64 row = 0; row < rows; row += at_once) {
      u32 wanted = 0;
      for (i64 k = 0; k < std::min(at_once, rows - row); ++k) wanted |= 1U << k * source.row_stride;
      with_span(std::max<i64>(source.step, std::bit_width(wanted)), [&]<int kSpan>() {
        split<kSpan>(to + row * target.row_stride, target.row_stride,
                     from + row * source.row_stride, source.step, width, wanted);
      });
    }
  }
};

}  // namespace

void transpose(Window to, Window from, i64 rows, i64 width, int bytes) {
  switch (bytes) {
    case 1: return Transposer<u8>::copy(to, from, rows, width);
    case 2: return Transposer<u16>::copy(to, from, rows, width);
    case 4: return Transposer<u32>::copy(to, from, rows, width);
    default: return Transposer<u64>::copy(to, from, rows, width);
  }
}

}  // namespace lanefold::cpu::LF_ISA
