#include "plan/cut.h"

#include <algorithm>

#include "plan/access.h"
#include "plan/arithmetic.h"

namespace lanefold::plan {
namespace {

// `ReduceColumns` ends each block with a `combine` for each column. If the state is larger than a
// cheap one, as a variance's is, the limit on a line's chunks is divided by this ratio.
constexpr int kCheapStateBytes = 12;
constexpr int kCostlyChunksRatio = 4;
// The chunks of a line are folded by the least team or else a warp, if that gives each thread at
// most `kChunksPerThread`, and otherwise by a whole block.
constexpr int kLeastChunksTeam = 4;
constexpr i64 kChunksPerThread = 4;

bool is_staged(const KernelSpec& spec) {
  return spec.kernel == Kernel::kScan || spec.kernel == Kernel::kReduceTiles;
}

// The threads that share a row of `ReduceRows`.
int row_team(const KernelSpec& spec, const Problem& problem, const Grouping& grouping) {
  const int pack = spec.pack[kInput];
  const int packs_in_16_bytes = full_input_pack(problem) / pack;
  const i64 packs = problem.length() / pack;
  const i64 most_items = most_row_items(spec, problem, grouping);
  // A team's first load covers a whole 32-byte sector, unless the row is shorter.
  const int least = clamp_pow2(packs, 1, kSectorBytes / kPackBytes * packs_in_16_bytes);
  const int team = clamp_pow2(ceil_div(packs, most_items), std::min(least, spec.team), spec.team);
  const MonoidInfo monoid = spec.monoid();
  if (!monoid.is_heavy() && !(monoid.traits & (kScaled | kSerial))) return team;
  const int line_team = std::min(team, 2 * kCacheLineBytes / kPackBytes * packs_in_16_bytes);
  return clamp_pow2(ceil_div(packs, most_items * grouping.costly_trips), line_team, spec.team);
}

int team_of(const KernelSpec& spec, const Problem& problem, const Grouping& grouping) {
  if (!spec.any_team) return spec.team;
  if (!is_staged(spec)) return row_team(spec, problem, grouping);
  return clamp_pow2(ceil_div(problem.length(), spec.items), 1, spec.team);
}

// A dense image takes the shortest odd run that needs no more tiles than the longest run does. A
// reduction of several tiles keeps the longest run, which divides into whole batches.
int items_of(const KernelSpec& spec, i64 length, i64 team) {
  const i64 tiles = ceil_div(length, team * spec.items);
  const bool adapts = is_staged(spec) && spec.image == kDense;
  if (!adapts || (tiles > 1 && spec.kernel != Kernel::kScan)) return spec.items;
  return static_cast<int>(std::min<i64>(ceil_div(length, tiles * team) | 1, spec.items));
}

// A tile takes interleaved lines whole if it can, which keeps it in one stretch of memory.
i64 lines_taken(const KernelSpec& spec, i64 room, i64 inner) {
  return is_staged(spec) && inner <= room ? room / inner * inner : room;
}

// A thread takes several short lines, as long as enough blocks remain to fill the device.
i64 room_in_rounds(const KernelSpec& spec, const Problem& problem, const Device& device) {
  const i64 most = spec.image != kDense
                       ? line_room(spec)
                       : spec.staged_lines * position_room(spec) / problem.length();
  i64 room = spec.threads;
  while (2 * room <= most && problem.lines() >= 2 * room * device.blocks_to_fill()) room *= 2;
  return room;
}

i64 chunk_length(const KernelSpec& spec, const Problem& problem, const Grouping& grouping,
                 const Cut& cut) {
  if (spec.kernel == Kernel::kScan) return cut.trip_length;
  const i64 trips = ceil_div(problem.length(), cut.trip_length);
  if (trips <= grouping.unsplit_trips) return trips * cut.trip_length;
  const i64 groups_alone = ceil_div(problem.inner(), cut.group_lines);
  const bool costly =
      spec.kernel == Kernel::kReduceColumns && spec.monoid().state_bytes > kCheapStateBytes;
  const i64 most_chunks =
      std::max<i64>(grouping.split_blocks / (costly ? kCostlyChunksRatio : 1) / groups_alone, 1);
  return std::max<i64>(grouping.chunk_trips, ceil_div(trips, most_chunks)) * cut.trip_length;
}

}  // namespace

i64 line_room(const KernelSpec& spec) {
  const int across = spec.kernel == Kernel::kReduceColumns ? spec.pack[kInput] : spec.rounds;
  return i64{spec.threads} / spec.team * across;
}

i64 position_room(const KernelSpec& spec) {
  return i64{spec.team} * spec.items * (spec.kernel == Kernel::kReduceRows ? spec.pack[kInput] : 1);
}

int loads_of_each(const Problem& problem, int loads) {
  return std::max(loads / static_cast<int>(ceil_pow2(problem.inputs)), 1);
}

int most_row_items(const KernelSpec& spec, const Problem& problem, const Grouping& grouping) {
  const int pack = spec.pack[kInput];
  const int elements = loads_of_each(problem, grouping.row_loads) * full_input_pack(problem);
  // Rows of bytes need a longer run to keep memory busy, and aligned integers have the registers.
  const bool light = problem.folds_integers() && !spec.masked && spec.access[kInput] == kAlong;
  return std::min(elements, std::max(grouping.longest_run, light ? 4 * pack : 0)) / pack;
}

Cut cut_of(const KernelSpec& spec, const Problem& problem, const Device& device) {
  Cut cut{};
  cut.team = team_of(spec, problem, device.grouping);
  cut.items = items_of(spec, problem.length(), cut.team);
  cut.trip_length = position_room(spec) / spec.team / spec.items * cut.team * cut.items;

  const bool has_rounds = is_staged(spec) && cut.team == 1 && problem.length() <= cut.items;
  const i64 room =
      has_rounds ? room_in_rounds(spec, problem, device) : line_room(spec) * spec.team / cut.team;
  cut.group_lines = lines_taken(spec, room, problem.inner());
  cut.groups = ceil_div(problem.lines(), cut.group_lines);

  cut.chunk_length = chunk_length(spec, problem, device.grouping, cut);
  cut.chunks = ceil_div(problem.length(), cut.chunk_length);
  cut.chunks_team = cut.chunks <= kChunksPerThread * kLeastChunksTeam ? kLeastChunksTeam
                    : cut.chunks <= kChunksPerThread * kWarp          ? kWarp
                                                                      : spec.threads;
  return cut;
}

}  // namespace lanefold::plan
