// Source to a loadable image, through NVRTC and the disk cache.
#pragma once

#include <vector>

#include "cuda/api.h"
#include "gpu/runtime.h"
#include "jit/disk_cache.h"

namespace lanefold::cuda {

class Compiler {
 public:
  Compiler(const std::string& nvrtc_library, jit::DiskCache cache);

  // Machine code for `architecture` (90 for sm_90) or, if this NVRTC is older than the GPU, PTX for
  // the driver to finish. Throws BuildError with the compiler's log.
  std::string compile(const std::string& source, const std::string& name, int architecture) const;

 private:
  void check(int status) const;

  Nvrtc nvrtc_;
  jit::DiskCache cache_;
  std::string version_;
  std::vector<int> architectures_;
};

}  // namespace lanefold::cuda
