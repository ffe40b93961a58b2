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
  // the driver to finish. Throws LastingError with the compiler's log.
  std::string compile(const std::string& source, const std::string& name, int architecture) const;

  // The -arch option for NVRTC. Throws LastingError if this NVRTC has dropped the architecture.
  std::string target(int architecture) const;
  // The cache key of this source: the NVRTC release, the options and the source itself.
  std::string key(const std::string& source, int architecture) const;
  const jit::DiskCache& cache() const { return cache_; }

 private:
  void check(int status) const;
  std::string translate(const std::string& source, const std::string& name,
                        const std::string& target) const;

  Nvrtc nvrtc_;
  jit::DiskCache cache_;
  std::vector<int> architectures_;
  std::string release_;
};

}  // namespace lanefold::cuda
