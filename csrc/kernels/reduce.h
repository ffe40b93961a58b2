// The reduction kernels. A team's threads take interleaved positions, so the monoid must commute.
#pragma once

#include "kernels/mover.h"
#include "kernels/outlet.h"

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

  // Loads packs that lie `step` positions apart. Only the first `count` are read.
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

// One block's group of lines and chunk of the axis, with the steps that all reductions share.
template <class C>
struct Reduction {
  using M = typename C::Monoid;
  using Value = typename M::Value;
  using State = typename M::State;
  using Index = typename C::Index;
  LF_CONST int kPack = C::Input::kPack;
  static_assert((M::kLaws & kCommutative) != 0, "these kernels reorder operands");

  Index group;
  u32 chunk;
  Index begin;
  Index end;

  // Blocks that run together read neighbouring memory.
  static LF_FN Reduction of_block(LF_CONSTANT Geometry& geometry, u32 block) {
    const Index length = static_cast<Index>(geometry.length);
    if (C::kSchedule == kStream) return {static_cast<Index>(block), 0, 0, length};
    const Division<u32> where = divide(block, C::kColumns ? geometry.groups : geometry.chunks);
    const u32 chunk = C::kColumns ? where.quotient : where.remainder;
    const Index begin = static_cast<Index>(chunk * geometry.chunk_length);
    return {static_cast<Index>(C::kColumns ? where.remainder : where.quotient), chunk, begin,
            begin + smaller(length - begin, static_cast<Index>(geometry.chunk_length))};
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

  // How many of a thread's packs begin before `end`. The first is at `position`, and each is
  // `width` times the team's size further on.
  static LF_FN int packs_before(LF_CONSTANT Args<C>& args, Index end, Index position, int width) {
    return over_team<C>(args.geometry, static_cast<int>(end - 1 - position)) / width + 1;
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
  LF_CONST int kPack = R::kPack;

  struct Shared {
    typename Team::Shared team;
    typename Outlet<C>::Shared outlet;
  };

  static LF_FN State fold_run(LF_CONSTANT Args<C>& args, typename R::Line row, Index position,
                              int step, int count) {
    const auto trip = R::trip(args, row, position, step, count);
    Run<typename M::Value, Index, C::kItems * kPack> run;
    LF_UNROLL
    for (int k = 0; k < C::kItems * kPack; ++k) {
      const int p = k / kPack;
      R::place(args, run, k, p < count, trip, p, k % kPack, position + p * step + k % kPack);
    }
    return R::fold(args, run, count * kPack);
  }

  static LF_FN void entry(Buffers<C> buffers, LF_CONSTANT Args<C>& args, LF_SHARED Shared& shared,
                          u32 tid, u32 block) {
    LF_CONSTANT Geometry& geometry = args.geometry;
    const R share = R::of_block(geometry, block);
    const u32 team = team_of<C>(geometry);
    const int step = static_cast<int>(team) * kPack;
    const Index line = share.group * over_team<C>(geometry, Index{C::kThreads}) +
                       static_cast<Index>(over_team<C>(geometry, tid));
    const bool real = line < geometry.lines;
    State total = M::identity();
    if (real) {
      const auto row = R::line_at(buffers, args, line);
      Index position = share.begin + static_cast<Index>((tid & (team - 1)) * kPack);
      for (; position + (C::kItems - 1) * step < share.end; position += C::kItems * step) {
        total = M::combine(total, fold_run(args, row, position, step, C::kItems));
      }
      if (position < share.end) {
        const int count = R::packs_before(args, share.end, position, kPack);
        total = M::combine(total, fold_run(args, row, position, step, count));
      }
    }
    const Array<State, 1> totals{{Team::reduce(total, shared.team, tid, team)}};
    if (real && Team::leads(tid, team))
      Outlet<C>::deliver(buffers, args, line, share.chunk, totals);
    Outlet<C>::close(buffers, args, shared.outlet, tid, share.group);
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
  using State = typename M::State;
  using Totals = Array<State, kPack>;
  using Team = TeamReduce<M, C::kThreads, C::kTeam, kWidth>;
  // A team has a state in each of kWarps warps. Shared memory holds those states for kTogether
  // columns of each pack, which is as many as fit 16 KiB.
  LF_CONST int kWarps = C::kThreads / Team::kPitch;
  LF_CONST int kRoom = (16 << 10) / (kWarps * kWidth * sizeof(State));
  LF_CONST int kTogether = kRoom >= kPack ? kPack : 1 << (Log2<kRoom / 2 + 1>::kValue);

  struct Shared {
    State partial[C::kTeam > 1 ? kWarps * kWidth * kTogether : 1];
    typename Outlet<C>::Shared outlet;
  };

  // One thread merges the warps' states of each line, so that the lines merge in parallel.
  static LF_FN void merge(Buffers<C> buffers, LF_CONSTANT Args<C>& args, LF_SHARED Shared& shared,
                          u32 tid, R share, Totals totals) {
    constexpr u32 kLines = kWidth * kTogether;
    LF_UNROLL
    for (int first = 0; first < kPack; first += kTogether) {
      if (first > 0) block_barrier();
      const u32 place = tid % Team::kPitch;
      LF_UNROLL
      for (int column = 0; column < kTogether; ++column) {
        const State state = Team::reduce_lanes(totals.at[first + column], tid);
        if (place < kWidth)
          shared.partial[tid / Team::kPitch * kLines + place * kTogether + column] = state;
      }
      block_barrier();
      LF_NO_UNROLL
      for (u32 n = tid; n < kLines; n += C::kThreads) {
        Array<State, 1> total{{shared.partial[n]}};
        for (int warp = 1; warp < kWarps; ++warp) {
          total.at[0] = M::combine(total.at[0], shared.partial[warp * kLines + n]);
        }
        const Index line = share.group * (kWidth * kPack) +
                           static_cast<Index>(n / kTogether * kPack + first + n % kTogether);
        if (line < args.geometry.lines) Outlet<C>::deliver(buffers, args, line, share.chunk, total);
      }
    }
  }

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

  static LF_FN void entry(Buffers<C> buffers, LF_CONSTANT Args<C>& args, LF_SHARED Shared& shared,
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
        append_runs(totals, args, columns, position, R::packs_before(args, share.end, position, 1));
      }
    }
    if (C::kTeam > 1) merge(buffers, args, shared, tid, share, totals);
    if (C::kTeam == 1 && real) Outlet<C>::deliver(buffers, args, line, share.chunk, totals);
    Outlet<C>::close(buffers, args, shared.outlet, tid, share.group);
  }
};

// Reduces dense lines that aligned packs do not fit: rows of odd length, and narrow columns.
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
    typename Outlet<C>::Shared outlet;
  };

  // The state of `count` elements of a run, from its element k.
  static LF_FN State fold_batch(Buffers<C> buffers, LF_CONSTANT Args<C>& args,
                                LF_SHARED const Shared& shared, Tile<C> tile, Seat seat, int k,
                                int count) {
    const auto x = Reader<C, typename C::Input>::template read<typename C::Element,
                                                               typename M::Value, C::kBatch>(
        buffers, args, tile, seat, k, count, shared.input);
    const auto flags = Reader<C, typename C::Flags>::template read<boolean, Index, C::kBatch>(
        buffers, args, tile, seat, k, count, shared.flags);
    const Index position = tile.position + static_cast<Index>(seat.first) + k;
    Run<typename M::Value, Index, C::kBatch> run;
    LF_UNROLL
    for (int b = 0; b < C::kBatch; ++b) {
      R::place(run, b, b < count, x.at[b], flags.at[b], position + b);
    }
    return R::fold(args, run, count);
  }

  // The first batch skips the `combine` with the identity, which matters for short lines.
  static LF_FN State append(State total, bool is_empty, State batch) {
    if (is_empty) return batch;
    return M::combine(total, batch);
  }

  // Whole batches need no bounds checks. `is_empty` says that `total` is still the identity.
  static LF_FN State append_run(State total, bool is_empty, Buffers<C> buffers,
                                LF_CONSTANT Args<C>& args, LF_SHARED const Shared& shared,
                                Tile<C> tile, Seat seat) {
    int k = 0;
    LF_NO_UNROLL
    for (; k + C::kBatch <= seat.count; k += C::kBatch) {
      total = append(total, is_empty && k == 0,
                     fold_batch(buffers, args, shared, tile, seat, k, C::kBatch));
    }
    if (k == seat.count) return total;
    return append(total, is_empty && k == 0,
                  fold_batch(buffers, args, shared, tile, seat, k, seat.count - k));
  }

  static LF_FN void entry(Buffers<C> buffers, LF_CONSTANT Args<C>& args, LF_SHARED Shared& shared,
                          u32 tid, u32 block) {
    LF_CONSTANT Geometry& geometry = args.geometry;
    const R share = R::of_block(geometry, block);
    const u32 team = team_of<C>(geometry);
    const Index span = static_cast<Index>(Tile<C>::span(geometry));
    State total = M::identity();
    for (Index position = share.begin;; position += span) {
      const Tile<C> tile = Tile<C>::at(geometry, share.group, position);
      Loader<C, typename C::Input>::load(buffers, args, tile, shared.input, tid);
      Loader<C, typename C::Flags>::load(buffers, args, tile, shared.flags, tid);
      await_copies();
      block_barrier();
      const bool last = C::kAnyTeam || C::kRounds > 1 || position + span >= share.end;
      LF_NO_UNROLL
      for (u32 round = 0; round < Tile<C>::rounds(geometry, tile); ++round) {
        const Seat seat = Tile<C>::seat(geometry, tile, tid, round);
        if (round > 0) total = M::identity();  // Only lines of one tile go in rounds.
        total = append_run(total, position == share.begin, buffers, args, shared, tile, seat);
        if (!last) break;
        const Array<State, 1> totals{{Team::reduce(total, shared.team, tid, team)}};
        if (seat.line < tile.lines && Team::leads(tid, team)) {
          const Index line = tile.line + static_cast<Index>(seat.line);
          Outlet<C>::deliver(buffers, args, line, share.chunk, totals);
        }
      }
      if (last) break;
      block_barrier();
    }
    Outlet<C>::close(buffers, args, shared.outlet, tid, share.group);
  }
};

}  // namespace lanefold
