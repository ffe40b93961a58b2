// Carries elements between a tensor and a dense buffer, for operands that the loops cannot use
// where they lie: those with a stride along the tile's width, or of another type.
#pragma once

#include "cpu/kernels.h"

namespace lanefold::cpu {

// The most elements of a staged tile, if they take 4 bytes or fewer. The buffers of one tile stay
// in the nearest caches.
inline constexpr i64 kStagedElements = 4096;

// A buffer has 8 bytes for each element, as even narrow elements have int64 indices.
struct Buffer {
  alignas(64) std::byte bytes[kStagedElements * sizeof(double)];
};

// Copies `rows` x `width` elements of `bytes` each.
void copy_window(Window to, Window from, i64 rows, i64 width, int bytes);

// Casts `rows` x `width` elements.
void convert_plane(Plane to, plan::Dtype to_dtype, Plane from, plan::Dtype from_dtype, i64 rows,
                   i64 width);

// Clamps `count` adjacent int64 values to the range of an integer dtype.
void clamp_to(plan::Dtype dtype, Plane plane, i64 count);

}  // namespace lanefold::cpu
