// Segments that are given by offsets. Even invalid offsets cause no read outside their tensor.
#pragma once

#include "kernels/ends.h"

namespace lanefold {

template <class C>
struct Segments {
  using Index = typename C::Index;
  using Offsets = LF_GLOBAL const typename C::Offsets::Type*;

  LF_CONST int kCrowd = 2 * C::kItems;  // a run with more segments than this is a crowd

  static LF_FN Offsets of(Buffers<C> buffers) { return data_of<typename C::Offsets>(buffers); }

  static LF_FN Index count(LF_CONSTANT Args<C>& args) {
    return static_cast<Index>(args.geometry.segments);
  }

  static LF_FN i64 offset(Offsets offsets, Index j) {
    return element_of<i64, i64>(Pack<typename C::Offsets::Type, 1>::load(offsets + j), 0);
  }

  // The position where segment j begins. Segments and positions count in the direction of travel.
  static LF_FN Index start(LF_CONSTANT Args<C>& args, Offsets offsets, Index j) {
    return static_cast<Index>(C::kReverse ? args.geometry.length - offset(offsets, count(args) - j)
                                          : offset(offsets, j));
  }

  // The index in the results of segment j, which counts in the direction of travel.
  static LF_FN Index number(LF_CONSTANT Args<C>& args, Index j) {
    return C::kReverse ? count(args) - 1 - j : j;
  }

  // The last segment in [j, j + size) that begins no later than `position`.
  static LF_FN Index bisect(LF_CONSTANT Args<C>& args, Offsets offsets, Index j, Index size,
                            Index position) {
    while (size > 1) {
      const Index left = size / 2;
      if (start(args, offsets, j + left) <= position) j += left;
      size -= left;
    }
    return j;
  }

  // Gallops from segment j to the one that holds `position`, so empty segments take log time.
  static LF_FN Index seek(LF_CONSTANT Args<C>& args, Offsets offsets, Index j, Index position) {
    Index step = 1;
    for (; step < count(args) - j && start(args, offsets, j + step) <= position; step *= 2)
      j += step;
    return bisect(args, offsets, j, smaller(step, count(args) - j), position);
  }

  // Bit k says that a segment begins, or the last one ends, at `position` + k. Segment j holds
  // `position`.
  static LF_FN u64 heads(LF_CONSTANT Args<C>& args, Offsets offsets, Index j, Index position) {
    u64 heads = start(args, offsets, j) == position ? 1 : 0;
    if (kCrowd < count(args) - j && start(args, offsets, j + kCrowd) <= position + C::kItems) {
      return heads | heads_in_crowd(args, offsets, j, position);
    }
    for (;;) {
      const Index next = start(args, offsets, j + 1);
      if (next <= position || next > position + C::kItems) return heads;
      heads |= u64{1} << (next - position);
      if (j + 1 == count(args)) return heads;
      j = seek(args, offsets, j + 1, next);
    }
  }

  // Among many empty segments, each step of the loop in `heads` would wait for a chain of loads.
  // This bisects for several positions at once, so that their loads overlap.
  static LF_FN u64 heads_in_crowd(LF_CONSTANT Args<C>& args, Offsets offsets, Index j,
                                  Index position) {
    constexpr int kSearches = 8;
    const Index size = seek(args, offsets, j, position + C::kItems) + 2 - j;
    u64 heads = 0;
    LF_NO_UNROLL
    for (int first = 1; first <= C::kItems; first += kSearches) {
      Array<Index, kSearches> found{};
      for (Index rest = size; rest > 1; rest -= rest / 2) {
        LF_UNROLL
        for (int k = 0; k < kSearches; ++k) {
          if (start(args, offsets, j + found.at[k] + rest / 2) <= position + first + k)
            found.at[k] += rest / 2;
        }
      }
      LF_UNROLL
      for (int k = 0; k < kSearches; ++k) {
        const bool begins = start(args, offsets, j + found.at[k]) == position + first + k;
        if (begins && first + k <= C::kItems) heads |= u64{1} << (first + k);
      }
    }
    return heads;
  }
};

// Runs before a scan by offsets. It checks the offsets, and writes the results of the empty
// segments, which the scan never meets.
template <class C>
struct EmptySegments {
  using Index = typename C::Index;
  struct Shared {};

  static LF_FN void entry(Buffers<C> buffers, LF_CONSTANT Args<C>& args,
                          LF_SHARED Shared& /*shared*/, u32 tid, u32 block) {
    LF_CONSTANT Geometry& geometry = args.geometry;
    const i64 task = i64{block} * C::kThreads + tid;
    const i64 line = task / geometry.segments;
    if (line >= geometry.lines) return;
    const Index segment = static_cast<Index>(task - line * geometry.segments);
    const i64 begin = Segments<C>::offset(Segments<C>::of(buffers), segment);
    const i64 end = Segments<C>::offset(Segments<C>::of(buffers), segment + 1);
    require_offsets(begin <= end && (segment > 0 || begin == 0) &&
                    (segment + 1 < geometry.segments || end == geometry.length));
    if (begin != end) return;
    const Array<typename C::Monoid::State, 1> initial{
        {Ends<C>::initial(buffers, args, static_cast<Index>(line), segment)}};
    Ends<C>::deliver(buffers, args, static_cast<Index>(line), segment, initial);
  }
};

}  // namespace lanefold
