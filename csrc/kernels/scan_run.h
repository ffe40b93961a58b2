// One thread's two passes over its run of a staged tile.
#pragma once

#include "kernels/collectives.h"
#include "kernels/mover.h"
#include "kernels/segments.h"
#include "kernels/steps.h"

namespace lanefold {

// The stages of all of a scan's operands. A result shares an input's stage if the planner allows
// it, which is safe because each thread overwrites only elements that it has read.
template <class C>
struct Stages {
  using M = typename C::Monoid;
  using SecondSlot =
      Either<(M::kTraits & kIndexed) != 0, typename C::Index, typename C::Second::Type>;
  using None = Port<u8, kOffsets, kAbsent, 1>;
  using Input = Stage<C, typename C::Input>;
  using FirstLender = Lender<C, typename C::Input, typename C::First>;
  using SecondLender = Lender<C, typename C::Input, typename C::Second>;
  using SeparateFirst = Stage<C, Either<C::kFirstInPlace, None, typename C::First>>;
  using SeparateSecond = Stage<C, Either<C::kSecondInPlace, None, typename C::Second>, SecondSlot>;
  using First = Either<C::kFirstInPlace, typename FirstLender::Type, SeparateFirst>;
  using Second = Either<C::kSecondInPlace, typename SecondLender::Type, SeparateSecond>;

  typename Input::Shared input;
  typename Stage<C, typename C::Flags>::Shared flags;
  typename SeparateFirst::Shared separate_first;
  typename SeparateSecond::Shared separate_second;

  static LF_FN LF_SHARED typename First::Shared& first(LF_SHARED Stages& s) {
    using Pointer = LF_SHARED typename First::Shared*;
    return C::kFirstInPlace ? *reinterpret_cast<Pointer>(&FirstLender::of(s.input))
                            : *reinterpret_cast<Pointer>(&s.separate_first);
  }
  static LF_FN LF_SHARED typename Second::Shared& second(LF_SHARED Stages& s) {
    using Pointer = LF_SHARED typename Second::Shared*;
    return C::kSecondInPlace ? *reinterpret_cast<Pointer>(&SecondLender::of(s.input))
                             : *reinterpret_cast<Pointer>(&s.separate_second);
  }

  static LF_FN void load(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Tile<C> tile,
                         LF_SHARED Stages& s, u32 tid) {
    Loader<C, typename C::Input>::load(buffers, args, tile, s.input, tid);
    Loader<C, typename C::Flags>::load(buffers, args, tile, s.flags, tid);
  }

  static LF_FN void store(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Tile<C> tile,
                          LF_SHARED Stages& s, u32 tid) {
    Mover<C, typename C::First, First>::store(buffers, args, tile, first(s), tid);
    Mover<C, typename C::Second, Second>::store(buffers, args, tile, second(s), tid);
  }
};

// Where a run lies among the segments that offsets give. See `Segments::heads`.
template <class Index>
struct Borders {
  Index segment;
  u64 heads;
};

template <class C>
struct ScanRun {
  using M = typename C::Monoid;
  using Value = typename M::Value;
  using State = typename M::State;
  using Index = typename C::Index;
  using Step = ItemOf<M>;
  using Shown = decltype(M::finish(State{}, Finish<Value>{}));
  LF_CONST bool kByOffsets = C::Offsets::kPresent;
  LF_CONST bool kInitialPerSegment = kByOffsets && C::Initial::kPresent;
  // A reduction that has offsets, or must keep its order, is a scan that writes only at the ends.
  LF_CONST bool kReduces = C::First::kAccess == kEnds || C::Second::kAccess == kEnds;
  LF_CONST bool kDelivers = kReduces || C::Final::kPresent;
  // A run is taken in whole batches, and its remainder one element at a time. In a padded image the
  // remainder is a whole batch: the line has room after it, and garbage there reaches no result.
  LF_CONST int kRest = C::kImage == kPaddedRows ? C::kBatch : 1;
  using Quick = typename QuickSteps<M>::Type;

  Tile<C> tile;
  Seat seat;
  Borders<Index> borders;

  static LF_FN Index line(ScanRun run) { return run.tile.line + static_cast<Index>(run.seat.line); }
  static LF_FN Index position(ScanRun run) {
    return run.tile.position + static_cast<Index>(run.seat.first);
  }

  static LF_FN Borders<Index> find_borders(Buffers<C> buffers, LF_CONSTANT Args<C>& args,
                                           Index position) {
    if (!kByOffsets) return {0, 0};
    const Index segment =
        Segments<C>::bisect(args, Segments<C>::of(buffers), 0, Segments<C>::count(args), position);
    return {segment, Segments<C>::heads(args, Segments<C>::of(buffers), segment, position)};
  }

  template <class P, class Element, class X, int N>
  static LF_FN Array<X, N> read(Buffers<C> buffers, LF_CONSTANT Args<C>& args, ScanRun run, int k,
                                LF_SHARED const typename Stage<C, P>::Shared& stage) {
    return Reader<C, P>::template read<Element, X, N>(buffers, args, run.tile, run.seat, k, N,
                                                      stage);
  }

  template <int N>
  static LF_FN Array<Step, N> items(Buffers<C> buffers, LF_CONSTANT Args<C>& args,
                                    LF_SHARED const Stages<C>& s, ScanRun run, int k) {
    const auto x = read<typename C::Input, typename C::Element, typename Stepper<M>::Element, N>(
        buffers, args, run, k, s.input);
    const auto flag = read<typename C::Flags, boolean, Index, N>(buffers, args, run, k, s.flags);
    const u32 heads = static_cast<u32>(run.borders.heads >> k);
    constexpr bool kMasks = (M::kTraits & kMasked) != 0 && C::Flags::kPresent;

    Array<Step, N> items;
    LF_UNROLL
    for (int b = 0; b < N; ++b) {
      items.at[b] = {x.at[b], position(run) + k + b,
                     unless_ignored(kMasks ? flag.at[b] : 1, x.at[b], C::kIgnoresNan),
                     kByOffsets ? static_cast<Index>(heads >> b & 1) : flag.at[b],
                     Ends<C>::how(args).parameter};
    }
    return items;
  }

  // At a head, finds the new segment's number, and restarts the state from that segment's initial
  // value.
  static LF_FN void cross_border(Buffers<C> buffers, LF_CONSTANT Args<C>& args,
                                 LF_THREAD ScanRun& run, LF_THREAD State& state,
                                 LF_THREAD Step& item, int k) {
    if (!kByOffsets || !(kInitialPerSegment || kDelivers)) return;
    if (item.head == 0 || k >= run.seat.count) return;
    LF_THREAD Index& segment = run.borders.segment;
    segment = Segments<C>::seek(args, Segments<C>::of(buffers), segment, item.position);
    if (!kInitialPerSegment) return;
    state = headed(Ends<C>::initial(buffers, args, line(run), Segments<C>::number(args, segment)));
    item.head = 0;
  }

  // Marks a state as the start of a segment, so that no carry is combined into it.
  static LF_FN State headed(State state) {
    Step head{};
    head.head = 1;
    return M::combine(Display<M>::before(M::identity(), head), state);
  }

  // The first pass finds the run's total.
  struct Totalling {
    State state;

    // Appends the N items from k. If `Steps` proves unsound, it returns false and keeps the state.
    template <int N, class Steps>
    static LF_FN bool advance(Buffers<C> buffers, LF_CONSTANT Args<C>& args,
                              LF_SHARED Stages<C>& stages, LF_THREAD ScanRun& run, int k,
                              LF_THREAD Totalling& passage) {
      Array<Step, N> batch = items<N>(buffers, args, stages, run, k);
      State state = passage.state;
      bool sound = true;
      LF_UNROLL
      for (int b = 0; b < N; ++b) {
        if (kInitialPerSegment) cross_border(buffers, args, run, state, batch.at[b], k + b);
        state = Steps::append(state, batch.at[b]);
        sound &= Steps::is_sound(state, passage.state);
      }
      if (sound) passage.state = Steps::settled(state);
      return sound;
    }
  };

  // The second pass starts from the carries and writes the results.
  template <class Left>
  struct Replaying {
    Left left;
    State state;

    template <int N, class Steps>
    static LF_FN bool advance(Buffers<C> buffers, LF_CONSTANT Args<C>& args,
                              LF_SHARED Stages<C>& stages, LF_THREAD ScanRun& run, int k,
                              LF_THREAD Replaying& passage) {
      const Index length = static_cast<Index>(args.geometry.length);
      const Array<Step, N> batch = items<N>(buffers, args, stages, run, k);
      State state = passage.state;
      State shown = Left::apply(passage.left, state);
      bool sound = true;
      Array<typename Shown::First, N> first;
      Array<typename Shown::Second, N> second;
      LF_UNROLL
      for (int b = 0; b < N; ++b) {
        Step item = batch.at[b];
        cross_border(buffers, args, run, state, item, k + b);
        const State before = choose(kInitialPerSegment && batch.at[b].head != 0, state, shown);
        state = Steps::append(state, item);
        sound &= Steps::is_sound(state, passage.state);
        shown = Left::apply(passage.left, state);

        const Shown results = Display<M>::results(
            choose(C::kExclusive, Display<M>::before(before, item), shown), item);
        first.at[b] = results.first;
        second.at[b] = reported(results.second, length);

        const bool ends =
            kByOffsets ? (run.borders.heads >> (k + b + 1) & 1) != 0 : item.position + 1 == length;
        if (kDelivers && ends && k + b < run.seat.count) {
          const Index segment = kByOffsets ? Segments<C>::number(args, run.borders.segment) : 0;
          Ends<C>::deliver(buffers, args, line(run), segment, Array<State, 1>{{shown}});
        }
      }
      if (!sound) return false;
      passage.state = Steps::settled(state);
      using S = Stages<C>;
      Strand<C, typename C::First, typename S::First>::write(buffers, args, run.tile, run.seat, k,
                                                             first, S::first(stages));
      Strand<C, typename C::Second, typename S::Second, typename S::SecondSlot>::write(
          buffers, args, run.tile, run.seat, k, second, S::second(stages));
      return true;
    }
  };

  template <class Passage>
  static LF_FN State walk(Buffers<C> buffers, LF_CONSTANT Args<C>& args,
                          LF_SHARED Stages<C>& stages, ScanRun run, Passage passage) {
    int k = 0;
    LF_NO_UNROLL
    for (; k + (C::kImage == kPaddedRows ? 1 : C::kBatch) <= run.seat.count; k += C::kBatch) {
      if (Passage::template advance<C::kBatch, Quick>(buffers, args, stages, run, k, passage))
        continue;
      if (!Same<Quick, SureSteps<M>>::kValue)
        Passage::template advance<C::kBatch, SureSteps<M>>(buffers, args, stages, run, k, passage);
    }
    LF_NO_UNROLL
    for (; kRest < C::kBatch && k < run.seat.count; ++k) {
      Passage::template advance<kRest, SureSteps<M>>(buffers, args, stages, run, k, passage);
    }
    return passage.state;
  }

  static LF_FN State total(Buffers<C> buffers, LF_CONSTANT Args<C>& args,
                           LF_SHARED Stages<C>& stages, ScanRun run) {
    return walk(buffers, args, stages, run, Totalling{M::identity()});
  }

  template <class Left>
  static LF_FN void replay(Buffers<C> buffers, LF_CONSTANT Args<C>& args,
                           LF_SHARED Stages<C>& stages, ScanRun run, Left left) {
    walk(buffers, args, stages, run, Replaying<Left>{left, Left::start(left)});
  }

  template <class X>
  static LF_FN X reported(X second, Index /*length*/) {
    return second;
  }
  static LF_FN Index reported(Index second, Index length) {
    return C::kReverse && (M::kTraits & kIndexed) != 0 ? mirrored(second, length) : second;
  }
};

}  // namespace lanefold
