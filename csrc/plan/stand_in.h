// What the known-answer check runs in place of a user's program.
//
// A user's function may be meant for some values only, or may magnify a last bit, so two sound
// kernels can disagree on it. A stand-in has the program's types, and so its loads, tiles and
// shuffles, with arithmetic that is exact on small integers.
#pragma once

#include "plan/kernels.h"

namespace lanefold::plan {

// The same kernels, but with the stand-in for their program if they have one.
KernelSpecs with_stand_in(KernelSpecs specs);

}  // namespace lanefold::plan
