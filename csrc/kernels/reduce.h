// The reductions. Threads take positions modulo their team's reach, so the monoid must commute.
// A split reduction leaves a state for each line and part, and `ReduceParts` finishes it.
#pragma once

#include "kernels/collectives.h"
#include "kernels/tile.h"

namespace lanefold {

// What the reduction kernels share: a block's share of the work, and the way out.
template <class C>
struct Reduction {
  using M = typename C::Monoid;
  using Value = typename M::Value;
  using State = typename M::State;
  using Index = typename C::Index;
  using InputPack = Pack<typename C::Input, C::kInputPack>;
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

  // C::kItems packs of a line, `step` positions apart, of which the first `count` exist.
  static LF_FN Array<InputPack, C::kItems> load(LF_CONSTANT Args<C>& args,
                                                LF_GLOBAL const typename C::Input* line,
                                                Index position, int step, int count) {
    Array<InputPack, C::kItems> packs{};
    LF_UNROLL
    for (int k = 0; k < C::kItems; ++k) {
      if (k >= count) continue;
      LF_GLOBAL const typename C::Input* from =
          line + position_offset<C>(args, kInput, position + k * step);
      packs.at[k] =
          C::kInputAccess == kUnaligned ? InputPack::load_unaligned(from) : InputPack::load(from);
    }
    return packs;
  }

  static LF_FN Part<Value> parameter(LF_CONSTANT Args<C>& args) {
    return bit_cast<Part<Value>>(static_cast<Bits<Value>>(args.geometry.parameter));
  }

  static LF_FN int packs_before(Index end, Index position, int step) {
    return static_cast<int>((end - position + step - 1) / step);
  }

  // Delivers the totals of N adjacent lines.
  template <int N>
  static LF_FN void deliver(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Index line, u32 part,
                            Array<State, N> totals) {
    if (C::kSchedule == kSplit) {
      LF_GLOBAL State* parts = reinterpret_cast<LF_GLOBAL State*>(buffers.scratch);
      LF_UNROLL
      for (int k = 0; k < N; ++k)
        parts[(line + k) * args.geometry.parts.value + part] = totals.at[k];
      return;
    }
    const Finish<Value> how{parameter(args), args.geometry.root != 0};
    using Finished = decltype(M::finish(State{}, how));
    Array<typename Finished::First, N> first;
    Array<typename Finished::Second, N> second;
    LF_UNROLL
    for (int k = 0; k < N; ++k) {
      const Finished results = M::finish(totals.at[k], how);
      first.at[k] = results.first;
      second.at[k] = results.second;
    }
    if (C::kFirstAccess != kAbsent) store<C::kFirstPack>(buffers.first, args, kFirst, line, first);
    if (C::kSecondAccess != kAbsent) {
      store<C::kSecondPack>(buffers.second, args, kSecond, line, second);
    }
  }

  template <int kPack, class T, class X, int N>
  static LF_FN void store(LF_GLOBAL T* to, LF_CONSTANT Args<C>& args, Operand operand, Index line,
                          Array<X, N> values) {
    to += line_offset<C>(args, operand, line);
    LF_UNROLL
    for (int first = 0; first < N; first += kPack) {
      Array<X, kPack> pack;
      LF_UNROLL
      for (int k = 0; k < kPack; ++k) pack.at[k] = values.at[first + k];
      store_values(to + first * args.kept[C::kKeptRank - 1].stride[operand], pack);
    }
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
  LF_CONST int kPack = C::kInputPack;
  LF_CONST int kStep = C::kTeam * kPack;

  static LF_FN State fold_run(LF_CONSTANT Args<C>& args, LF_GLOBAL const typename C::Input* row,
                              Index position, int count) {
    const auto packs = R::load(args, row, position, kStep, count);
    Run<typename M::Value, Index, C::kItems * kPack> run;
    LF_UNROLL
    for (int k = 0; k < C::kItems * kPack; ++k) {
      run.value[k] = k / kPack < count ? value_of<C>(packs.at[k / kPack], k % kPack) : M::padding();
      run.position[k] = position + k / kPack * kStep + k % kPack;
    }
    run.count = count * kPack;
    run.parameter = R::parameter(args);
    return RunFolder<M>::fold(run);
  }

  static LF_FN void run(Buffers<C> buffers, LF_CONSTANT Args<C>& args, LF_SHARED Shared& shared,
                        u32 tid, u32 block) {
    const R share = R::of_block(args.geometry, block);
    const Index line = share.group * (C::kThreads / C::kTeam) + static_cast<Index>(tid / C::kTeam);
    const bool real = line < args.geometry.lines;
    State total = M::identity();
    if (real) {
      LF_GLOBAL const typename C::Input* row = buffers.input + line_offset<C>(args, kInput, line);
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
  LF_CONST int kPack = C::kInputPack;
  LF_CONST int kWidth = C::kThreads / C::kTeam;
  using Totals = Array<typename M::State, kPack>;
  using Team = TeamReduce<M, C::kThreads, C::kTeam, kWidth>;
  using Shared = typename Team::Shared;

  static LF_FN void append_runs(LF_THREAD Totals& totals, LF_CONSTANT Args<C>& args,
                                LF_GLOBAL const typename C::Input* columns, Index position,
                                int count) {
    const auto packs = R::load(args, columns, position, C::kTeam, count);
    LF_UNROLL
    for (int column = 0; column < kPack; ++column) {
      Run<typename M::Value, Index, C::kItems> run;
      LF_UNROLL
      for (int k = 0; k < C::kItems; ++k) {
        run.value[k] = k < count ? value_of<C>(packs.at[k], column) : M::padding();
        run.position[k] = position + k * C::kTeam;
      }
      run.count = count;
      run.parameter = R::parameter(args);
      totals.at[column] = M::combine(totals.at[column], RunFolder<M>::fold(run));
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
      LF_GLOBAL const typename C::Input* columns =
          buffers.input + line_offset<C>(args, kInput, line);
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
  using Team = TeamReduce<M, C::kThreads, C::kTeam>;

  struct Shared {
    typename M::Value values[Tile<C>::kSlots];
    typename Team::Shared team;
  };

  static LF_FN State fold_run(LF_CONSTANT Args<C>& args, LF_SHARED const Shared& shared,
                              Tile<C> tile, u32 line, u32 first) {
    const int count = static_cast<int>(tile.positions) - static_cast<int>(first);
    Run<typename M::Value, Index, C::kItems> run;
    LF_UNROLL
    for (int k = 0; k < C::kItems; ++k) {
      run.value[k] = M::padding();
      if (k < count) run.value[k] = shared.values[Tile<C>::slot(line, first) + k];
      run.position[k] = tile.position + static_cast<Index>(first) + k;
    }
    run.count = smaller(larger(count, 0), C::kItems);
    run.parameter = R::parameter(args);
    return RunFolder<M>::fold(run);
  }

  static LF_FN void run(Buffers<C> buffers, LF_CONSTANT Args<C>& args, LF_SHARED Shared& shared,
                        u32 tid, u32 block) {
    const R share = R::of_block(args.geometry, block);
    const u32 first = Tile<C>::run_of(tid);
    Tile<C> tile = Tile<C>::at(args.geometry, share.group, share.begin);
    State earlier = M::identity();  // lines of several tiles have one round
    for (;;) {
      InputMover<C>::load(args, tile, buffers.input, shared.values, tid);
      block_barrier();
      const Index next = tile.position + Index{Tile<C>::kSpan};
      if (C::kRounds > 1 || next >= share.end) break;
      earlier = M::combine(earlier, fold_run(args, shared, tile, Tile<C>::line_of(tid, 0), first));
      tile = Tile<C>::at(args.geometry, share.group, next);
      block_barrier();
    }
    for (u32 round = 0; round < C::kRounds; ++round) {
      const u32 line = Tile<C>::line_of(tid, round);
      const State own = M::combine(earlier, fold_run(args, shared, tile, line, first));
      const Array<State, 1> totals{{Team::reduce(own, shared.team, tid)}};
      if (line < tile.lines && Team::leads(tid)) {
        R::deliver(buffers, args, tile.line + static_cast<Index>(line), share.part, totals);
      }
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
    LF_GLOBAL const State* parts = reinterpret_cast<LF_GLOBAL const State*>(buffers.scratch);
    State total = M::identity();
    for (u32 part = tid % C::kTeam; part < count; part += C::kTeam) {
      total = M::combine(total, parts[i64{line} * count + part]);
    }
    const Array<State, 1> totals{{Team::reduce(total, shared, tid)}};
    if (count > 0 && Team::leads(tid)) Reduction<C>::deliver(buffers, args, line, 0, totals);
  }
};

}  // namespace lanefold
