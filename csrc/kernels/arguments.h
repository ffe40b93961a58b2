// What the planner tells a kernel: constants that it is compiled with, and numbers that it is
// launched with. Every number is an int64, so that all compilers lay them out alike.
#pragma once

#include "monoids/vocabulary.h"

namespace lanefold {

// A fold reads one tensor and writes up to two.
enum Operand : int { kInput, kFirst, kSecond, kOperands };

// How a kernel reaches an operand.
enum Access : int {
  kAbsent,    // a result that is not wanted
  kAlong,     // by aligned packs that lie along the axis
  kAcross,    // by aligned packs that lie across lines
  kFlat,      // a tile is one stretch of memory, at any alignment
  kUnaligned  // by packs put together from single elements
};

enum Schedule : int {
  kStream,      // a block walks its lines from end to end
  kSplit,       // a block takes one part of the axis, and leaves its total in scratch
  kRescan,      // a block scans one tile from the totals that earlier launches left
  kSinglePass,  // a block scans one tile from the totals that other blocks publish meanwhile
};

// Divides numbers below 2^31 by a multiplication (Granlund and Montgomery).
struct Divisor {
  i64 value;
  i64 magic;
  i64 shift;
};

struct Extent {
  Divisor size;
  i64 stride[kOperands];
};

struct Geometry {
  i64 lines;
  i64 length;
  i64 group_lines;  // the lines of one block
  Divisor groups;
  i64 part_length;  // the positions of one part of the axis: a scan's tile, a reduction's chunk
  Divisor parts;
  i64 level;  // of the tree of tiles, for a launch that totals one

  // For `kFlat`: lines that are interleaved, the elements that they have in one tile, and each
  // operand's address in elements, modulo 16 bytes.
  Divisor inner;
  Divisor slab;
  i64 phase[kOperands];

  // See `Finish`. The parameter comes as the bits of a Value.
  i64 parameter;
  i64 root;
};

template <int kKeptRank, int kAxisRank>
struct Arguments {
  Geometry geometry;
  Extent kept[kKeptRank];
  Extent axis[kAxisRank];
};

}  // namespace lanefold
