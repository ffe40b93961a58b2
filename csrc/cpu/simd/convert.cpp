// Casts between any two element types, for `dtype=` and for results that the loops do not store.
#include "cpu/simd/states.h"

namespace lanefold::cpu::LF_ISA {
namespace {

template <class To, class From>
LF_FN Held<To> cast(From x) {
  if constexpr (std::is_same_v<To, boolean>) {
    return x != 0;
  } else if constexpr (std::is_same_v<To, u8>) {
    return static_cast<u8>(static_cast<i64>(x));  // as torch does, so that negative floats wrap
  } else {
    return static_cast<Held<To>>(x);
  }
}

// Each batch is loaded as `Held<From>`, cast by a loop that the compiler vectorises, and stored.
template <class From, class To>
__attribute__((noinline)) LF_LOOP void convert_all(const std::byte* from, std::byte* to,
                                                   i64 count) {
  using Source = Vector<Held<From>>;
  using Result = Vector<Held<To>>;
  constexpr int kBatch = kVectorBytes / 4;
  for_each_vector<kBatch>(count, [&]<class Count>(i64 start, Count /*lanes*/) {
    const i64 size = std::is_same_v<Count, Whole> ? kBatch : count - start;
    Held<From> source[kBatch] = {};
    for_each_vector<kLanes<Source>>(size, [&](i64 k, auto lanes) {
      const Source x = load<Source>(reinterpret_cast<const From*>(from) + start + k, lanes);
      std::memcpy(source + k, &x, sizeof(x));
    });
    Held<To> result[kBatch];
#pragma GCC unroll 1
    for (int k = 0; k < kBatch; ++k) result[k] = cast<To>(source[k]);
    for_each_vector<kLanes<Result>>(size, [&](i64 k, auto lanes) {
      store(reinterpret_cast<To*>(to) + start + k, load<Result>(result + k, Whole{}), lanes);
    });
  });
}

template <class From>
void pairs_to_bool(const std::byte* from, std::byte* to, i64 count) {
  const auto* pairs = reinterpret_cast<const From*>(from);
  for (i64 k = 0; k < count; ++k)
    to[k] = static_cast<std::byte>((pairs[k].x != 0) | (pairs[k].y != 0));
}

}  // namespace

const char* const kFlagsOfBuild = LF_FLAGS;

Converter converter(plan::Dtype from, plan::Dtype to) {
  return plan::with_type(from, [=]<class From>() {
    return plan::with_type(to, []<class To>() -> Converter {
      if constexpr (Parts<From>::kCount == Parts<To>::kCount) {
        return [](const std::byte* source, std::byte* target, i64 count) {
          convert_all<Part<From>, Part<To>>(source, target, count * Parts<To>::kCount);
        };
      } else if constexpr (std::is_same_v<To, boolean>) {
        return pairs_to_bool<From>;
      } else {
        return nullptr;
      }
    });
  });
}

}  // namespace lanefold::cpu::LF_ISA
