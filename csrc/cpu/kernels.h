// The leaves of the CPU back end: loops over one block of memory, compiled from simd/ once for each
// instruction set. The drivers that call them know no types.
#pragma once

#include <cstddef>

#include "plan/problem.h"

namespace lanefold::cpu {

// Layers of rows of adjacent elements. Pitches are in elements.
struct Plane {
  std::byte* data;
  i64 pitch;
  i64 layer_pitch = 0;
};

enum Layout : u8 {
  kRows,     // a block's rows are lines, and its width runs along the axis
  kColumns,  // the other way round
  // So few columns, with no gap between rows, that a vector holds several positions.
  kTwoColumns,
  kThreeColumns,
  kFourColumns,
  kLayouts
};

// Only columns come in several layers, each with lines and states of its own.
struct Block {
  plan::PerOperand<Plane> plane;
  i64 layers;
  i64 rows;
  i64 width;
  i64 position;      // along the axis, of the first element
  double parameter;  // see `Finish`
};

// A state holds `lanes` lines side by side. Row scans alone have one state for each line.
struct Kernels {
  int lanes;
  int state_bytes;
  int index_bytes;
  int laws;
  plan::PerOperand<plan::Dtype> dtype;  // what the loops read and write

  void (*clear)(void* states, i64 count);
  void (*merge)(void* states, const void* later, i64 count);

  // These are null for a layout that has no loop. Each appends the block to `states`; for a scan
  // that is the running total, and `carries` (which may be null) goes in front of every output.
  void (*fold[kLayouts])(const Block& block, void* states);
  void (*scan[kLayouts])(const Block& block, void* states, const void* carries);

  // Writes `width` results for each layer.
  void (*finish)(const Block& block, const void* states, bool root);
};

// Casts adjacent elements as torch does. A pair is cast only to a pair or to bool.
using Converter = void (*)(const std::byte* from, std::byte* to, i64 count);

struct InstructionSet {
  const char* name;
  const Kernels& (*scan)(plan::Fold, plan::Dtype);
  const Kernels& (*reduce)(plan::Fold, plan::Dtype);
  Converter (*converter)(plan::Dtype from, plan::Dtype to);
};

// The best one that this processor has and that ATEN_CPU_CAPABILITY allows.
const InstructionSet& instruction_set();

// Each set's code has a namespace to itself, or the linker could mix their inline functions.
#define LF_DECLARE_INSTRUCTION_SET(name)                  \
  namespace name {                                        \
  const Kernels& scan_kernels(plan::Fold, plan::Dtype);   \
  const Kernels& reduce_kernels(plan::Fold, plan::Dtype); \
  Converter converter(plan::Dtype from, plan::Dtype to);  \
  }
LF_DECLARE_INSTRUCTION_SET(baseline)
LF_DECLARE_INSTRUCTION_SET(avx2)
LF_DECLARE_INSTRUCTION_SET(avx512)
#undef LF_DECLARE_INSTRUCTION_SET

}  // namespace lanefold::cpu
