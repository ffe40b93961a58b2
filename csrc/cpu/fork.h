// Keeps torch's threads usable in a forked child.
#pragma once

namespace lanefold::cpu {

// Whether a fork may have left OpenMP waiting for threads that this process does not have.
bool may_have_lost_threads();

}  // namespace lanefold::cpu
