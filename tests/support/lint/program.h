// A program as Python would write it, with each kind of field and function.
#pragma once

using namespace lanefold;

struct UserProgram {
  using Inputs = Types<f16, i64>;
  using Numbers = Types<float>;
  using Fields = Types<float, i64, boolean>;
  LF_CONST int kResults = 2;
  LF_CONST bool kCommutes = true;
  LF_CONST bool kWide = true;

  template <class L>
  static LF_FN Values<L, Fields> map(Values<L, Inputs> x, Values<L, Numbers> n) {
    using F = Math<L, float>;
    const auto y = F::pow(F::sin(Math<L, bf16>::to(at<0>(x))), F::tanh(at<0>(n)));
    return tuple_of(y, Math<L, i8>::to(F::floor(y)), Logic<L, float>::lt(y, y));
  }
  template <class L>
  static LF_FN Values<L, Fields> identity() {
    return Fields::from_words<L>({}, Fields::Each{});
  }
  template <class L>
  static LF_FN Values<L, Fields> combine(Values<L, Fields> a, Values<L, Fields> b) {
    using I = Math<L, i64>;
    return tuple_of(Math<L, float>::logaddexp(at<0>(a), at<0>(b)),
                    I::gcd(I::fmod(at<1>(a), at<1>(b)), I::bitwise_right_shift(at<1>(a), at<1>(b))),
                    Math<L, boolean>::bitwise_or(at<2>(a), at<2>(b)));
  }
};
