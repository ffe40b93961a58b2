// Rounding of non-negative counts.
#pragma once

#include <algorithm>
#include <bit>

#include "monoids/vocabulary.h"

namespace lanefold::plan {

constexpr i64 ceil_div(i64 n, i64 d) { return (n + d - 1) / d; }
constexpr i64 round_up(i64 n, i64 step) { return ceil_div(n, step) * step; }
constexpr i64 ceil_pow2(i64 n) { return static_cast<i64>(std::bit_ceil(static_cast<u64>(n))); }
constexpr i64 floor_pow2(i64 n) { return static_cast<i64>(std::bit_floor(static_cast<u64>(n))); }

// Rounds `wanted` up to a power of two, and clamps it. If the bounds cross, `least` wins.
constexpr int clamp_pow2(i64 wanted, i64 least, i64 most) {
  return static_cast<int>(std::clamp(ceil_pow2(wanted), least, std::max(least, most)));
}

}  // namespace lanefold::plan
