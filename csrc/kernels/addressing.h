// From a line and a position to memory.
//
// Every kernel is a template over a configuration C, which gpu/source.cpp writes from the
// `KernelSpec` of plan/kernels.h. C::Index counts lines and positions; offsets are always 64-bit.
#pragma once

#include "kernels/arguments.h"

namespace lanefold {

template <class C>
using Args = Arguments<C::kOperands, C::kNumbers, C::kKeptRank, C::kAxisRank>;

// How a kernel reaches one operand: its element type, its `Access`, and N elements to a pack.
// A staged input that is `kAhead` is read one position further on, and as zero at the last one.
template <class T, Operand kItsOperand, Access kItsAccess, int N, bool kIsAhead = false>
struct Port {
  using Type = T;
  LF_CONST Operand kOperand = kItsOperand;
  LF_CONST Access kAccess = kItsAccess;
  LF_CONST int kPack = N;
  LF_CONST bool kAhead = kIsAhead;
  LF_CONST bool kPresent = kAccess != kAbsent;
  LF_CONST bool kStaged = kAccess == kAlong || kAccess == kAcross || kAccess == kFlat;
};

template <class C>
struct Buffers {
  LF_GLOBAL u8* operand[C::kOperands];
  LF_GLOBAL u8* scratch;
};

template <class P, class C>
LF_FN LF_GLOBAL typename P::Type* data_of(Buffers<C> buffers) {
  return reinterpret_cast<LF_GLOBAL typename P::Type*>(buffers.operand[P::kOperand]);
}

template <class T, class C>
LF_FN LF_GLOBAL T* scratch_of(Buffers<C> buffers) {
  return reinterpret_cast<LF_GLOBAL T*>(buffers.scratch);
}

// The threads that share a line. With C::kAnyTeam, C::kTeam is only the most that there may be.
template <class C>
LF_FN u32 team_of(LF_CONSTANT Geometry& geometry) {
  return C::kAnyTeam ? 1U << static_cast<u32>(geometry.team_log) : C::kTeam;
}
// n divided by the size of a team.
template <class C, class I>
LF_FN I over_team(LF_CONSTANT Geometry& geometry, I n) {
  return C::kAnyTeam ? n >> static_cast<u32>(geometry.team_log) : n / C::kTeam;
}

template <class I>
struct Division {
  I quotient;
  I remainder;
};

template <class I>
LF_FN Division<I> divide(I n, LF_CONSTANT FastDivisor& d) {
  const u32 high = static_cast<u32>(u64{static_cast<u32>(n)} * static_cast<u32>(d.magic) >> 32);
  const I quotient = sizeof(I) == 4 ? static_cast<I>((high + static_cast<u32>(n)) >> d.shift)
                                    : n / static_cast<I>(d.value);
  return {quotient, n - quotient * static_cast<I>(d.value)};
}

// The offset of a row-major index.
template <int kRank, class I, int N>
LF_FN i64 offset_of(I index, LF_CONSTANT Extent<N>* dims, Operand operand) {
  i64 offset = 0;
  LF_UNROLL
  for (int d = kRank - 1; d > 0; --d) {
    const Division<I> step = divide(index, dims[d].size);
    offset += step.remainder * dims[d].stride[operand];
    index = step.quotient;
  }
  return offset + index * dims[0].stride[operand];
}

template <class C>
LF_FN i64 line_offset(LF_CONSTANT Args<C>& args, Operand operand, typename C::Index line) {
  return offset_of<C::kKeptRank>(line, args.kept, operand);
}

// Positions count in the direction of travel.
template <class C>
LF_FN i64 position_offset(LF_CONSTANT Args<C>& args, Operand operand, typename C::Index position) {
  if (C::kReverse) position = static_cast<typename C::Index>(args.geometry.length) - 1 - position;
  return offset_of<C::kAxisRank>(position, args.axis, operand);
}

}  // namespace lanefold
