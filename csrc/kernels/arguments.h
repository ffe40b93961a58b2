// What the planner tells a kernel: constants that it is compiled with, and numbers that it is
// launched with. Every number is an int64, so that all compilers lay them out alike.
#pragma once

#include "monoids/vocabulary.h"

namespace lanefold {

// The tensors of a fold. Only the input is always there.
enum Operand : int {
  kInput,
  kFirst,  // the first result
  kSecond,
  kFinal,    // a scan's last carry, unrounded
  kFlags,    // the heads of a scan's segments, or the elements that a reduction keeps
  kInitial,  // the initial value
  kOffsets,
  // Only a fold with a program has the operands that follow.
  kMoreInputs,
  kMoreResults = kMoreInputs + 11,
  kOperands = kMoreResults + 6
};

// How a kernel reaches an operand.
enum Access : u8 {
  kAbsent,
  kAlong,      // by aligned packs that lie along the axis
  kAcross,     // by aligned packs that lie across lines
  kFlat,       // a tile is one stretch of memory, at any alignment
  kUnaligned,  // by packs put together from adjacent elements
  kDirect,     // each thread moves its own elements, with no stage and at any stride
  kConstant,   // it is the same all along a line, or in a reduction all through a pack
  kImmediate,  // it is one number, which comes in the arguments
  kEnds,       // it has one element for each line, or for each segment of a line
  kOpaque,     // it holds the monoid's own states, as they lie in registers
};

// How a tile lies in shared memory. See kernels/stage.h.
enum Image : int { kPaddedRows, kWideColumns, kDense };

enum Schedule : int {
  kStream,      // a block walks its lines from end to end
  kSplit,       // a block takes one chunk of the axis, and leaves its total in scratch
  kRescan,      // a block scans one tile from the totals that earlier launches left
  kSinglePass,  // a block takes one chunk, and the totals of other chunks as their blocks leave
                // them
};

// Scratch begins with counters, which every kernel leaves at zero. A scan has one, with a cache
// line to itself, and a reduction has one for each group of lines.
enum : int { kTicketWords = 16, kGroupCounters = 256 };

// Divides numbers below 2^31 by a multiplication (Granlund and Montgomery).
struct FastDivisor {
  i64 value;
  i64 magic;
  i64 shift;
};

template <int N>
struct Extent {
  FastDivisor size;
  i64 stride[N];
};

struct Geometry {
  i64 epoch;  // marks what this launch publishes, among what earlier ones left in scratch
  i64 lines;
  i64 length;
  FastDivisor group_lines;  // the lines of one block
  FastDivisor groups;
  i64 chunk_length;  // the positions that one block takes of a split line
  FastDivisor chunks;
  i64 level;            // the level of the tree of tiles that `ScanLevel` fills
  i64 chunks_team_log;  // log2 of the threads that fold the chunks of a reduction's line

  i64 team_log;       // for `C::kAnyTeam`: log2 of the threads that share a line
  i64 items;          // for `kDense`: the positions in a thread's run
  FastDivisor span;   // for `kDense`: the positions in a tile
  FastDivisor inner;  // for `kDense`: the lines that are interleaved in memory
  i64 segments;       // the segments of a line, or the opaque states that it has

  // See `Finish`. The parameter comes as the bits of a Value.
  i64 parameter;
  i64 variant;
  i64 counts;

  // The bytes of an input and of an initial value that are `kImmediate`.
  i64 input[2];
  i64 initial[2];
};

// A kernel's arguments. N is the number of its operands.
template <int N, int kNumbers, int kKeptRank, int kAxisRank>
struct Arguments {
  Geometry geometry;
  i64 phase[N];  // for `kFlat`: the address in elements, modulo 16 bytes
  i64 segment_stride[N];
  Array<i64, (kNumbers > 0 ? kNumbers : 1)> numbers;  // of a user's program
  Extent<N> kept[kKeptRank];
  Extent<N> axis[kAxisRank];
};

}  // namespace lanefold
