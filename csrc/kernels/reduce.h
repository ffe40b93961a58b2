// The reductions. Threads take positions modulo their team's reach, so the monoid must commute.
// A split reduction leaves a state for each line and part, and `ReduceParts` finishes it.
#pragma once

#include "kernels/collectives.h"
#include "kernels/ends.h"
#include "kernels/stage.h"

namespace lanefold {

// What a thread loads of one operand in a trip through its loop: C::kItems packs of a line.
template <class C, class P>
struct Trip {
  using Loaded = Pack<typename P::Type, C::Input::kPack>;
  using Packs = Array<Loaded, C::kItems>;
  using Line = LF_GLOBAL const typename P::Type*;

  static LF_FN Line line(Buffers<C> buffers, LF_CONSTANT Args<C>& args, typename C::Index line) {
    return data_of<P>(buffers) + line_offset<C>(args, P::kOperand, line);
  }

  // The packs lie `step` positions apart, and the first `count` exist.
  static LF_FN Packs load(LF_CONSTANT Args<C>& args, Line line, typename C::Index position,
                          int step, int count) {
    const i64 given = C::kColumns ? args.kept[C::kKeptRank - 1].stride[P::kOperand]
                                  : args.axis[C::kAxisRank - 1].stride[P::kOperand];
    const i64 stride = P::kAccess == kUnaligned ? 1 : P::kAccess == kConstant ? 0 : given;
    const bool aligned = P::kAccess == kAlong || P::kAccess == kAcross;
    Packs packs{};
    LF_UNROLL
    for (int k = 0; k < C::kItems; ++k) {
      if (!P::kPresent || k >= count) continue;
      const Line from = line + position_offset<C>(args, P::kOperand, position + k * step);
      packs.at[k] = aligned ? Loaded::load(from) : Loaded::gather(from, stride);
    }
    return packs;
  }

  // Element j of pack p, cast to Element and then to Value.
  template <class Element, class Value>
  static LF_FN Value element(LF_CONSTANT Args<C>& /*args*/, Packs packs, int p, int j) {
    return element_of<Element, Value>(packs.at[p], j);
  }
};

// What the reduction kernels share: a block's share of the work, and the way out.
template <class C>
struct Reduction {
  using M = typename C::Monoid;
  using Value = typename M::Value;
  using State = typename M::State;
  using Index = typename C::Index;
  LF_CONST int kPack = C::Input::kPack;
  static_assert((M::kLaws & kCommutative) != 0, "these kernels reorder operands");

  Index group;
  u32 part;
  Index begin;
  Index end;

  // Blocks that run together read neighbouring memory.
  static LF_FN Reduction of_block(LF_CONSTANT Geometry& geometry, u32 block) {
    const Index length = static_cast<Index>(geometry.length);
    if (C::kSchedule == kStream) return {static_cast<Index>(block), 0, 0, length};
    const Division<u32> where = divide(block, C::kColumns ? geometry.groups : geometry.parts);
    const u32 part = C::kColumns ? where.quotient : where.remainder;
    const Index begin = static_cast<Index>(part * geometry.part_length);
    return {static_cast<Index>(C::kColumns ? where.remainder : where.quotient), part, begin,
            begin + smaller(length - begin, static_cast<Index>(geometry.part_length))};
  }

  using Input = Trip<C, typename C::Input>;
  using Flags = Trip<C, typename C::Flags>;

  // Where a thread's line begins.
  struct Line {
    typename Input::Line input;
    typename Flags::Line flags;
  };

  static LF_FN Line line_at(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Index line) {
    return {Input::line(buffers, args, line), Flags::line(buffers, args, line)};
  }

  struct Packs {
    typename Input::Packs input;
    typename Flags::Packs flags;
  };

  static LF_FN Packs trip(LF_CONSTANT Args<C>& args, Line line, Index position, int step,
                          int count) {
    return {Input::load(args, line.input, position, step, count),
            Flags::load(args, line.flags, position, step, count)};
  }

  template <int N>
  static LF_FN void place(LF_THREAD Run<Value, Index, N>& run, int k, bool real, Value x,
                          Index flag, Index position) {
    run.value[k] = choose(real, x, M::padding());
    run.position[k] = position;
    run.kept[k] = real ? unless_ignored(C::Flags::kPresent ? flag : 1, x, C::kIgnoresNan) : 0;
  }

  // Element j of a trip's pack p becomes the run's element k.
  template <int N>
  static LF_FN void place(LF_CONSTANT Args<C>& args, LF_THREAD Run<Value, Index, N>& run, int k,
                          bool real, Packs trip, int p, int j, Index position) {
    place(run, k, real, Input::template element<typename C::Element, Value>(args, trip.input, p, j),
          Flags::template element<boolean, Index>(args, trip.flags, p, j), position);
  }

  template <int N>
  static LF_FN State fold(LF_CONSTANT Args<C>& args, Run<Value, Index, N> run, int count) {
    run.count = count;
    run.parameter = Ends<C>::how(args).parameter;
    run.gaps = false;
    return RunFolder<M>::fold(run);
  }

  static LF_FN int packs_before(Index end, Index position, int step) {
    return static_cast<int>((end - position + step - 1) / step);
  }

  // Delivers the totals of N adjacent lines.
  template <int N>
  static LF_FN void deliver(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Index line, u32 part,
                            Array<State, N> totals) {
    if (C::kSchedule == kSplit) {
      LF_GLOBAL State* parts = scratch_of<State>(buffers);
      LF_UNROLL
      for (int k = 0; k < N; ++k)
        parts[(line + k) * args.geometry.parts.value + part] = totals.at[k];
      return;
    }
    LF_UNROLL
    for (int k = 0; k < (C::Seed::kPresent ? N : 0); ++k) {
      totals.at[k] = M::combine(Ends<C>::seed(buffers, args, line + k, 0), totals.at[k]);
    }
    Ends<C>::deliver(buffers, args, line, 0, totals);
  }
};

// Packs lie along the axis, and a team of adjacent threads shares a line.
template <class C>
struct ReduceRows {
  using R = Reduction<C>;
  using M = typename C::Monoid;
  using State = typename M::State;
  using Index = typename C::Index;
  using Team = TeamReduce<M, C::kThreads, C::kTeam>;
  using Shared = typename Team::Shared;
  LF_CONST int kPack = R::kPack;
  LF_CONST int kStep = C::kTeam * kPack;

  static LF_FN State fold_run(LF_CONSTANT Args<C>& args, typename R::Line row, Index position,
                              int count) {
    const auto trip = R::trip(args, row, position, kStep, count);
    Run<typename M::Value, Index, C::kItems * kPack> run;
    LF_UNROLL
    for (int k = 0; k < C::kItems * kPack; ++k) {
      const int p = k / kPack;
      R::place(args, run, k, p < count, trip, p, k % kPack, position + p * kStep + k % kPack);
    }
    return R::fold(args, run, count * kPack);
  }

  static LF_FN void run(Buffers<C> buffers, LF_CONSTANT Args<C>& args, LF_SHARED Shared& shared,
                        u32 tid, u32 block) {
    const R share = R::of_block(args.geometry, block);
    const Index line = share.group * (C::kThreads / C::kTeam) + static_cast<Index>(tid / C::kTeam);
    const bool real = line < args.geometry.lines;
    State total = M::identity();
    if (real) {
      const auto row = R::line_at(buffers, args, line);
      Index position = share.begin + static_cast<Index>(tid % C::kTeam * kPack);
      for (; position + (C::kItems - 1) * kStep < share.end; position += C::kItems * kStep) {
        total = M::combine(total, fold_run(args, row, position, C::kItems));
      }
      if (position < share.end) {
        const int count = R::packs_before(share.end, position, kStep);
        total = M::combine(total, fold_run(args, row, position, count));
      }
    }
    const Array<State, 1> totals{{Team::reduce(total, shared, tid)}};
    if (real && Team::leads(tid)) R::deliver(buffers, args, line, share.part, totals);
  }
};

// Packs lie across lines, and adjacent threads take adjacent packs.
template <class C>
struct ReduceColumns {
  using R = Reduction<C>;
  using M = typename C::Monoid;
  using Index = typename C::Index;
  LF_CONST int kPack = R::kPack;
  LF_CONST int kWidth = C::kThreads / C::kTeam;
  using Totals = Array<typename M::State, kPack>;
  using Team = TeamReduce<M, C::kThreads, C::kTeam, kWidth>;
  using Shared = typename Team::Shared;

  static LF_FN void append_runs(LF_THREAD Totals& totals, LF_CONSTANT Args<C>& args,
                                typename R::Line columns, Index position, int count) {
    const auto trip = R::trip(args, columns, position, C::kTeam, count);
    LF_UNROLL
    for (int column = 0; column < kPack; ++column) {
      Run<typename M::Value, Index, C::kItems> run;
      LF_UNROLL
      for (int k = 0; k < C::kItems; ++k) {
        R::place(args, run, k, k < count, trip, k, column, position + k * C::kTeam);
      }
      totals.at[column] = M::combine(totals.at[column], R::fold(args, run, count));
    }
  }

  static LF_FN void run(Buffers<C> buffers, LF_CONSTANT Args<C>& args, LF_SHARED Shared& shared,
                        u32 tid, u32 block) {
    const R share = R::of_block(args.geometry, block);
    const Index line = (share.group * kWidth + static_cast<Index>(tid % kWidth)) * kPack;
    const bool real = line < args.geometry.lines;
    Totals totals;
    LF_UNROLL
    for (int column = 0; column < kPack; ++column) totals.at[column] = M::identity();
    if (real) {
      const auto columns = R::line_at(buffers, args, line);
      Index position = share.begin + static_cast<Index>(tid / kWidth);
      for (; position + (C::kItems - 1) * C::kTeam < share.end; position += C::kItems * C::kTeam) {
        append_runs(totals, args, columns, position, C::kItems);
      }
      if (position < share.end) {
        append_runs(totals, args, columns, position,
                    R::packs_before(share.end, position, C::kTeam));
      }
    }
    LF_UNROLL
    for (int column = 0; column < kPack; ++column) {
      if (Team::kCrossesWarps && column > 0) block_barrier();
      totals.at[column] = Team::reduce(totals.at[column], shared, tid);
    }
    if (real && Team::leads(tid)) R::deliver(buffers, args, line, share.part, totals);
  }
};

// For dense lines that aligned packs do not fit: rows of odd length, and narrow columns.
template <class C>
struct ReduceTiles {
  using R = Reduction<C>;
  using M = typename C::Monoid;
  using State = typename M::State;
  using Index = typename C::Index;
  using Team = TeamReduce<M, C::kThreads, C::kTeam, Tile<C>::kStride>;

  struct Shared {
    typename Stage<C, typename C::Input>::Shared input;
    typename Stage<C, typename C::Flags>::Shared flags;
    typename Team::Shared team;
  };

  static LF_FN State fold_batch(Buffers<C> buffers, LF_CONSTANT Args<C>& args,
                                LF_SHARED const Shared& shared, Tile<C> tile, Seat seat, int k) {
    const auto x =
        Reader<C, typename C::Input>::template read<typename C::Element, typename M::Value>(
            buffers, args, tile, seat, k, shared.input);
    const auto flags = Reader<C, typename C::Flags>::template read<boolean, Index>(
        buffers, args, tile, seat, k, shared.flags);
    const Index position = tile.position + static_cast<Index>(seat.first) + k;
    Run<typename M::Value, Index, C::kBatch> run;
    LF_UNROLL
    for (int b = 0; b < C::kBatch; ++b) {
      R::place(run, b, k + b < seat.count, x.at[b], flags.at[b], position + b);
    }
    return R::fold(args, run, smaller(seat.count - k, C::kBatch));
  }

  static LF_FN State append_run(State total, Buffers<C> buffers, LF_CONSTANT Args<C>& args,
                                LF_SHARED const Shared& shared, Tile<C> tile, Seat seat) {
    // Long lines fill nearly all of their runs, and those need no test for each element.
    const bool full = C::kTeam * C::kItems > 4 * kWarpSize && seat.count == C::kItems;
    const Seat whole{seat.line, seat.first, C::kItems};
    LF_UNROLL
    for (int k = 0; k < C::kItems; k += C::kBatch) {
      if (full) total = M::combine(total, fold_batch(buffers, args, shared, tile, whole, k));
    }
    LF_NO_UNROLL
    for (int k = 0; k < (full ? 0 : seat.count); k += C::kBatch) {
      total = M::combine(total, fold_batch(buffers, args, shared, tile, seat, k));
    }
    return total;
  }

  static LF_FN void run(Buffers<C> buffers, LF_CONSTANT Args<C>& args, LF_SHARED Shared& shared,
                        u32 tid, u32 block) {
    const R share = R::of_block(args.geometry, block);
    State total = M::identity();
    for (Index position = share.begin;; position += Index{Tile<C>::kSpan}) {
      const Tile<C> tile = Tile<C>::at(args.geometry, share.group, position);
      Loader<C, typename C::Input>::load(buffers, args, tile, shared.input, tid);
      Loader<C, typename C::Flags>::load(buffers, args, tile, shared.flags, tid);
      await_copies();
      block_barrier();
      // Lines of several tiles have one round.
      const bool last = C::kRounds > 1 || position + Index{Tile<C>::kSpan} >= share.end;
      LF_NO_UNROLL
      for (u32 round = 0; round < C::kRounds; ++round) {
        const Seat seat = Tile<C>::seat(tile, tid, round);
        if (C::kRounds > 1) total = M::identity();
        total = append_run(total, buffers, args, shared, tile, seat);
        if (!last) break;
        const Array<State, 1> totals{{Team::reduce(total, shared.team, tid)}};
        if (seat.line < tile.lines && Team::leads(tid)) {
          R::deliver(buffers, args, tile.line + static_cast<Index>(seat.line), share.part, totals);
        }
      }
      if (last) return;
      block_barrier();
    }
  }
};

template <class C>
struct ReduceParts {
  using M = typename C::Monoid;
  using State = typename M::State;
  using Index = typename C::Index;
  using Team = TeamReduce<M, C::kThreads, C::kTeam>;
  using Shared = typename Team::Shared;

  static LF_FN void run(Buffers<C> buffers, LF_CONSTANT Args<C>& args, LF_SHARED Shared& shared,
                        u32 tid, u32 block) {
    const Index line =
        static_cast<Index>(block) * (C::kThreads / C::kTeam) + static_cast<Index>(tid / C::kTeam);
    const u32 count = line < args.geometry.lines ? static_cast<u32>(args.geometry.parts.value) : 0;
    LF_GLOBAL const State* parts = scratch_of<State>(buffers);
    State total = M::identity();
    for (u32 part = tid % C::kTeam; part < count; part += C::kTeam) {
      total = M::combine(total, parts[i64{line} * count + part]);
    }
    const Array<State, 1> totals{{Team::reduce(total, shared, tid)}};
    if (count > 0 && Team::leads(tid)) Reduction<C>::deliver(buffers, args, line, 0, totals);
  }
};

}  // namespace lanefold
