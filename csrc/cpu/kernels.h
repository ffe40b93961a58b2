// The leaves of the CPU back end: loops over one tile of memory, compiled from simd/ once for each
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
  bool repeats = false;  // whether a row is one element over and over; see `may_repeat`
};

// Part of a tensor, with strides in elements.
struct Window {
  std::byte* data;
  i64 row_stride;
  i64 step;
};

// Whether the loops look at an operand's `repeats`.
inline bool may_repeat(const plan::Problem& problem, Operand operand) {
  return operand == kInput ? problem.program != nullptr : !plan::is_result(operand);
}

enum Layout : u8 {
  kRows,     // a tile's rows are lines, and its width runs along the axis
  kColumns,  // a tile's rows are positions, and its width runs across lines
  // Columns that are contiguous and so few that one vector holds several positions.
  kNarrow,
  kLayouts
};

// The memory that one call of a loop takes. Only columns have several layers of lines.
struct Tile {
  explicit Tile(const plan::Problem& problem) : problem(problem) {}

  const plan::Problem& problem;  // for its options
  plan::PerOperand<Plane> plane{};
  i64 layers = 1;
  i64 rows = 1;
  i64 width = 1;
  i64 position = 0;  // where the tile begins, in the direction of travel
};

// One monoid's loops. A state holds `lanes` lines side by side, but only one in a scan of rows.
struct Kernels {
  int lanes;
  int state_bytes;
  int index_bytes;
  int laws;
  int traits;
  int narrow_columns;                   // the most columns that `kNarrow` takes
  int short_row;                        // the longest row that is quicker to fold transposed
  plan::PerOperand<plan::Dtype> dtype;  // what the loops read and write

  void (*clear)(void* states, i64 count);
  void (*merge)(void* states, const void* later, i64 count);
  // Reads `width` initial values for each layer. Those of several words lie `pitch` apart.
  void (*initialise)(const Tile& tile, void* states);

  // Each loop appends the tile to `states`. If the tile has a plane for results, a scan writes
  // them, with `carries` (which may be null) combined in front of each.
  void (*fold[kLayouts])(const Tile& tile, void* states, const void* carries);

  // Writes `width` results, or a scan's states, for each layer.
  void (*finish)(const Tile& tile, const void* states);
};

// Casts adjacent elements as torch does. A pair is cast only to a pair or to bool.
using Converter = void (*)(const std::byte* from, std::byte* to, i64 count);

// The dtype in which a fold's loops hold an element. A loop takes seconds to compile, so rare loops
// exist for fewer dtypes. `wrapped` says that the monoid is `Masked` or `Segmented`.
constexpr plan::Dtype loop_dtype(plan::Fold fold, plan::Dtype element, bool wrapped) {
  using plan::Fold;
  if (!plan::is_floating(plan::part_of(element))) return wrapped ? plan::Dtype::kLong : element;
  const bool is_rare = fold == Fold::kUnboundedRecurrence || fold == Fold::kUnboundedAdjoint ||
                       fold == Fold::kScaledCumprod || fold == Fold::kScaledRecurrence ||
                       (wrapped && plan::job_of(fold) == plan::Job::kReduce);
  return is_rare && plan::size_of(element) == 2 ? plan::Dtype::kFloat : element;
}

struct InstructionSet {
  const char* name;
  const char* flags;  // the compiler flags of its loops
  const Kernels& (*scan)(plan::Fold, plan::Dtype, bool segmented);
  const Kernels& (*reduce)(plan::Fold, plan::Dtype, bool masked);
  Converter (*converter)(plan::Dtype from, plan::Dtype to);
  // Copies elements of up to 8 bytes to rows of adjacent ones, by loading across the source's rows.
  void (*transpose)(Window to, Window from, i64 rows, i64 width, int bytes);
};

// The best instruction set that this processor has and that ATEN_CPU_CAPABILITY allows.
const InstructionSet& instruction_set();

// Each set's code has a namespace to itself, or the linker could mix their inline functions.
#define LF_DECLARE_INSTRUCTION_SET(name)                        \
  namespace name {                                              \
  extern const char* const kFlagsOfBuild;                       \
  const Kernels& scan_kernels(plan::Fold, plan::Dtype, bool);   \
  const Kernels& reduce_kernels(plan::Fold, plan::Dtype, bool); \
  Converter converter(plan::Dtype from, plan::Dtype to);        \
  void transpose(Window, Window, i64, i64, int);                \
  }
LF_DECLARE_INSTRUCTION_SET(baseline)
LF_DECLARE_INSTRUCTION_SET(avx2)
LF_DECLARE_INSTRUCTION_SET(avx512)
#undef LF_DECLARE_INSTRUCTION_SET

}  // namespace lanefold::cpu
