#include "cpu/simd/program.h"

namespace lanefold::cpu::LF_ISA {

template <class M, class In, class Out>
using BuiltInScan =
    Scan<M, typename InputOf<typename In::Element, typename Stepper<M>::Element>::Type, Out>;

const Kernels& scan_kernels(plan::Fold fold, plan::Dtype dtype, bool segmented) {
  return look_up<BuiltInScan, Segmented, plan::Job::kScan>(fold, dtype, segmented);
}

}  // namespace lanefold::cpu::LF_ISA
