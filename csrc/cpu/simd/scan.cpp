#include "cpu/simd/scan.h"

namespace lanefold::cpu::LF_ISA {

const Kernels& scan_kernels(plan::Fold fold, plan::Dtype dtype, bool segmented) {
  return look_up<Scan, Segmented, plan::Job::kScan>(fold, dtype, segmented);
}

}  // namespace lanefold::cpu::LF_ISA
