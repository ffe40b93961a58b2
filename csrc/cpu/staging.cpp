#include "cpu/staging.h"

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>

namespace lanefold::cpu {
namespace {

template <int kBytes>
void copy_elements(Window to, Window from, i64 rows, i64 width) {
  for (i64 row = 0; row < rows; ++row) {
    std::byte* target = to.data + row * to.row_stride * kBytes;
    const std::byte* source = from.data + row * from.row_stride * kBytes;
#pragma GCC unroll 4
    for (i64 k = 0; k < width; ++k) {
      std::memcpy(target + k * to.step * kBytes, source + k * from.step * kBytes, kBytes);
    }
  }
}

}  // namespace

void copy_window(Window to, Window from, i64 rows, i64 width, int bytes) {
  constexpr i64 kLongLoop = 8;
  const auto turn = [&] {
    std::swap(rows, width);
    std::swap(to.row_stride, to.step);
    std::swap(from.row_stride, from.step);
  };
  if (width == 1 || (to.step != 1 && to.row_stride == 1 && rows > 1)) turn();
  if (to.row_stride == width * to.step && from.row_stride == width * from.step) {
    width *= std::exchange(rows, 1);
  }

  // Vector loads pay only up to this stride, where a vector still holds several wanted elements.
  constexpr i64 kNearStride = 4;
  if (to.step == 1 && bytes <= 8 && rows * width >= 4 * kLongLoop && from.step > 1) {
    const auto transpose = instruction_set().transpose;
    const bool rows_adjoin =
        from.row_stride > 0 && from.row_stride < std::min(from.step, kNearStride);
    if (rows > 1 && rows_adjoin &&
        (width >= kLongLoop || (from.row_stride == 1 && to.row_stride == width))) {
      return transpose(to, from, rows, width, bytes);
    }
    if (from.step <= kNearStride && width >= kLongLoop) {
      for (i64 row = 0; row < rows; ++row) {
        transpose({to.data + row * to.row_stride * bytes, 0, 1},
                  {from.data + row * from.row_stride * bytes, 1, from.step}, 1, width, bytes);
      }
      return;
    }
  }
  if (to.step == 1 && from.step == 1 && width >= kLongLoop) {
    for (i64 row = 0; row < rows; ++row) {
      std::memcpy(to.data + row * to.row_stride * bytes, from.data + row * from.row_stride * bytes,
                  width * bytes);
    }
    return;
  }

  // The inner loop should be long, and then should take the shorter steps through memory.
  const bool nearer_down = to.row_stride + from.row_stride < to.step + from.step;
  if (width < kLongLoop ? rows > width : rows >= kLongLoop && nearer_down) turn();
  switch (bytes) {
    case 1: return copy_elements<1>(to, from, rows, width);
    case 2: return copy_elements<2>(to, from, rows, width);
    case 4: return copy_elements<4>(to, from, rows, width);
    case 8: return copy_elements<8>(to, from, rows, width);
    default: return copy_elements<16>(to, from, rows, width);
  }
}

void convert_plane(Plane to, plan::Dtype to_dtype, Plane from, plan::Dtype from_dtype, i64 rows,
                   i64 width) {
  const Converter convert = instruction_set().converter(from_dtype, to_dtype);
  if (to.pitch == width && from.pitch == width) width *= std::exchange(rows, 1);
  for (i64 row = 0; row < rows; ++row) {
    convert(from.data + row * from.pitch * plan::size_of(from_dtype),
            to.data + row * to.pitch * plan::size_of(to_dtype), width);
  }
}

void clamp_to(plan::Dtype dtype, Plane plane, i64 count) {
  const auto [lowest, highest] = plan::range_of(dtype);
  for (i64& x : std::span(reinterpret_cast<i64*>(plane.data), count))
    x = std::clamp(x, lowest, highest);
}

}  // namespace lanefold::cpu
