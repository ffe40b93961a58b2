#include "cpu/simd/reduce.h"

namespace lanefold::cpu::LF_ISA {

const Kernels& reduce_kernels(plan::Fold fold, plan::Dtype dtype, bool masked) {
  return look_up<Reduce, Masked, plan::Job::kReduce>(fold, dtype, masked);
}

}  // namespace lanefold::cpu::LF_ISA
