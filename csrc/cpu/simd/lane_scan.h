// A scan over the lanes of one vector, in halves. With kInner lines side by side, neighbouring
// lanes belong to different lines.
#pragma once

#include <bit>

#include "cpu/simd/intrinsics.h"
#include "monoids/table.h"

namespace lanefold::cpu::LF_ISA {

template <class M, int kInner>
struct LaneScan {
  using V = typename M::Value;
  using I = typename M::Index;
  using State = typename M::State;
  using Step = ItemOf<M>;
  static constexpr int kWidth = kLanes<V>;
  static constexpr int kPositions = std::bit_floor(unsigned{kWidth / kInner});
  static constexpr bool kAbsorbs = requires(State s, V x) { M::absorbs(s, x); };
  static constexpr bool kWeighs = requires(V x) { M::weighable(x, x); };
  static constexpr bool kTiered = requires(V x) { M::is_lower(x); };
  static constexpr bool kHasPlain = (M::kTraits & kScaled) != 0 && requires { typename M::Plain; };

  // A shuffle in groups of 2 x kHalf positions. The right half of a group gets the last position of
  // its left half, and the left half gets the second operand.
  template <int kHalf>
  struct LeftTotal {
    constexpr int operator()(int lane) const {
      const int position = lane / kInner;
      return position & kHalf ? ((position & -kHalf) - 1) * kInner + lane % kInner : kWidth + lane;
    }
  };

  template <int kPosition>
  struct Repeat {
    constexpr int operator()(int lane) const { return kPosition * kInner + lane % kInner; }
  };

  struct Delay {
    constexpr int operator()(int lane) const {
      return lane < kInner ? kWidth + lane : lane - kInner;
    }
  };

  // Broadcasts the lines' states at one position to every position.
  template <int kPosition>
  LF_FN static State repeat(State s) {
    return shuffle_states<M, Repeat<kPosition>>(s, s);
  }
  LF_FN static State repeat(State s, int position) {
    return permute_fields(s, lane_numbers<I>() % kInner + position * kInner);
  }

  // Shifts each state to the next position, and puts `first` in the first position.
  LF_FN static State delayed(State s, State first) { return shuffle_states<M, Delay>(s, first); }

  template <int kHalf = 1>
  LF_FN static State scan(State s) {
    if constexpr (kHalf == kPositions) {
      return s;
    } else {
      return scan<2 * kHalf>(M::combine(shuffle_states<M, LeftTotal<kHalf>>(s, M::identity()), s));
    }
  }

  // Applies `M::settled`, if there is one, to a state that no carry will be combined into.
  LF_FN static State settled(State s) {
    if constexpr (requires { M::settled(s); }) {
      return M::settled(s);
    } else if constexpr ((M::kTraits & kSegmented) != 0) {
      return {LaneScan<typename M::Inner, kInner>::settled(s.inner), s.headed};
    } else {
      return s;
    }
  }

  LF_FN static bool can_regroup(Step item) {
    if constexpr ((M::kTraits & kSegmented) != 0) {
      return LaneScan<typename M::Inner, kInner>::can_regroup(item);
    } else if constexpr ((M::kTraits & kSerial) != 0 && !kWeighs) {
      return all_lanes(M::template regroupable<kWidth>(item));
    } else {
      return true;
    }
  }

  LF_FN static bool stays_in_lower_tier(State running, V x) {
    return all_lanes(M::is_lower(x) && running.upper == 0);
  }

  // Appends one item to each lane, where every lane is a different line.
  LF_FN static State append(State running, Step item) {
    if constexpr (kTiered) {
      if (stays_in_lower_tier(running, item.x)) [[likely]]
        return {M::Tier::combine(running.lower, item.x), running.upper};
    }
    return settled(Stepper<M>::append(running, item));
  }

  // Combines `running` into a scanned vector, and appends that vector's total to `running`.
  LF_FN static State carried(State& running, State scanned) {
    const State result = settled(M::combine(running, scanned));
    running = settled(M::combine(running, repeat<kPositions - 1>(scanned)));
    return result;
  }

  // Returns the inclusive scan of one vector from `running`, and broadcasts its total to `running`.
  LF_FN static State advance(State& running, Step item) {
    if constexpr ((M::kTraits & kSegmented) != 0) {
      // Segments make this branch hard to predict, so only a monoid with a shortcut takes it.
      using Bare = LaneScan<typename M::Inner, kInner>;
      if constexpr (Bare::kAbsorbs || Bare::kWeighs || Bare::kTiered || Bare::kHasPlain) {
        if (all_lanes(item.head == 0)) return {Bare::advance(running.inner, item), running.headed};
      }
    }
    if constexpr (kAbsorbs) {
      if (all_lanes(M::absorbs(running, item.x))) return running;
    }
    if constexpr (kWeighs) {
      // A line's first element is its first reference, and so has no weight.
      const V x = item.x;
      const auto is_empty = running.others < 0;
      const V reference = is_empty ? shuffle<Every<0, 0>, kWidth>(x, x) : running.reference;
      if (all_lanes(M::weighable(x, reference))) {
        item.x = is_empty && lane_numbers<I>() == 0 ? V{} : M::weight(x - reference);
        running = {reference, is_empty ? V{} : running.others};
        return {reference, LaneScan<Sum<V, I>, 1>::advance(running.others, item)};
      }
    }
    if constexpr (kTiered) {
      if (stays_in_lower_tier(running, item.x)) [[likely]]
        return {LaneScan<typename M::Tier, kInner>::advance(running.lower, item), running.upper};
    }
    if constexpr (kHasPlain) {
      using Plain = LaneScan<typename M::Plain, kInner>;
      if (Plain::can_regroup(item)) [[likely]]
        return carried(running, M::of_plain(Plain::scan(Stepper<typename M::Plain>::lift(item))));
    }
    const State each = Stepper<M>::lift(item);
    if (!can_regroup(item)) [[unlikely]] {
      State result{};
#pragma GCC unroll 1
      for (int lane = 0; lane < kWidth; ++lane) {
        running = settled(M::combine(running, repeat(each, lane)));
        result = choose(lane_numbers<I>() == lane, running, result);
      }
      return result;
    }
    return carried(running, scan(each));
  }
};

}  // namespace lanefold::cpu::LF_ISA
