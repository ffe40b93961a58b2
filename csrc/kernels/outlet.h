// How a reduction writes its results. A split reduction leaves a state for each line and chunk in
// scratch. The group's last block or a second launch folds those states, both in the same order.
#pragma once

#include "kernels/collectives.h"
#include "kernels/ends.h"

namespace lanefold {

template <class C>
struct Outlet {
  using M = typename C::Monoid;
  using State = typename M::State;
  using Index = typename C::Index;
  using Team = TeamReduce<M, C::kThreads, C::kThreads>;

  struct Shared {
    typename Team::Shared team;
    u32 ticket;
  };

  static LF_FN LF_GLOBAL State* chunks_of(Buffers<C> buffers, LF_CONSTANT Args<C>& args,
                                          Index line) {
    return reinterpret_cast<LF_GLOBAL State*>(scratch_of<u32>(buffers) + kGroupCounters) +
           line * args.geometry.chunks.value;
  }

  // Writes the results of N adjacent lines, from totals that lack their initial values.
  template <int N>
  static LF_FN void finish(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Index line,
                           Array<State, N> totals) {
    LF_UNROLL
    for (int k = 0; k < (C::Initial::kPresent ? N : 0); ++k) {
      totals.at[k] = M::combine(Ends<C>::initial(buffers, args, line + k, 0), totals.at[k]);
    }
    Ends<C>::deliver(buffers, args, line, 0, totals);
  }

  // Takes the totals of N adjacent lines over one chunk. A streaming block's chunk is the whole
  // line.
  template <int N>
  static LF_FN void deliver(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Index line, u32 chunk,
                            Array<State, N> totals) {
    if (C::kSchedule == kStream) return finish(buffers, args, line, totals);
    LF_UNROLL
    for (int k = 0; k < N; ++k) chunks_of(buffers, args, line + k)[chunk] = totals.at[k];
  }

  // How many lines a block finishes at a time.
  static LF_FN Index lines_at_once(LF_CONSTANT Geometry& geometry) {
    return C::kThreads >> geometry.chunks_team_log;
  }

  // Folds the chunks of `lines_at_once` lines from `first`, stopping at `end`, and writes results.
  static LF_FN void fold_chunks(Buffers<C> buffers, LF_CONSTANT Args<C>& args,
                                LF_SHARED Shared& shared, u32 tid, Index first, Index end) {
    LF_CONSTANT Geometry& geometry = args.geometry;
    const u32 team = 1U << geometry.chunks_team_log;
    const Index line = first + static_cast<Index>(tid >> geometry.chunks_team_log);
    const u32 count = line < end ? static_cast<u32>(geometry.chunks.value) : 0;
    State total = M::identity();
    for (u32 chunk = tid & (team - 1); chunk < count; chunk += team) {
      total = M::combine(total, chunks_of(buffers, args, line)[chunk]);
    }
    const Array<State, 1> totals{{Team::reduce(total, shared.team, tid, team)}};
    if (count > 0 && Team::leads(tid, team)) finish(buffers, args, line, totals);
  }

  // Every thread calls this after its last `deliver`. The group's last block folds the chunks.
  static LF_FN void close(Buffers<C> buffers, LF_CONSTANT Args<C>& args, LF_SHARED Shared& shared,
                          u32 tid, Index group) {
    if (C::kSchedule != kSinglePass) return;
    LF_CONSTANT Geometry& geometry = args.geometry;
    const u32 chunks = static_cast<u32>(geometry.chunks.value);
    block_barrier();
    if (tid == 0) shared.ticket = take_fenced_ticket(scratch_of<u32>(buffers) + group, chunks);
    block_barrier();
    if (shared.ticket + 1 < chunks) return;

    const Index lines = static_cast<Index>(geometry.group_lines.value);
    const Index end = smaller((group + 1) * lines, static_cast<Index>(geometry.lines));
    for (Index first = group * lines; first < end; first += lines_at_once(geometry)) {
      fold_chunks(buffers, args, shared, tid, first, end);
      block_barrier();
    }
  }
};

template <class C>
struct ReduceChunks {
  using Index = typename C::Index;
  using Shared = typename Outlet<C>::Shared;

  static LF_FN void entry(Buffers<C> buffers, LF_CONSTANT Args<C>& args, LF_SHARED Shared& shared,
                          u32 tid, u32 block) {
    Outlet<C>::fold_chunks(buffers, args, shared, tid,
                           static_cast<Index>(block) * Outlet<C>::lines_at_once(args.geometry),
                           static_cast<Index>(args.geometry.lines));
  }
};

}  // namespace lanefold
