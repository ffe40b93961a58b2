#include "cpu/compiled.h"

#include <unistd.h>

#include <fstream>
#include <sstream>

#include "cpu/host.h"
#include "jit/disk_cache.h"
#include "jit/error.h"
#include "jit/library.h"
#include "jit/once.h"
#include "plan/program.h"

namespace lanefold::cpu {
namespace {

constexpr const char* kLibrary =
#include "cpu_library.inc"  // written by setup.py
    ;

struct Spec {
  const plan::Program* program;
  plan::Fold fold;
  plan::Dtype element;
  plan::Dtype held;
  bool wrapped;
  u32 broadcast_along;
  u32 broadcast_across;
  auto operator<=>(const Spec&) const = default;
};

// A bit for each input that is the same all along the innermost of the dims. A merge reads no
// inputs, and a problem has no dims yet when it is asked for the layout of its states.
u32 broadcast_over(const plan::Problem& problem, const plan::Dims& dims) {
  if (problem.merges() || dims.rank() == 0) return 0;
  const plan::Dim& dim = dims.back();
  u32 mask = 0;
  for (int k = 0; k < problem.inputs; ++k) {
    if (dim.size > 1 && dim.stride[plan::input_operand(k)] == 0) mask |= 1U << k;
  }
  return mask;
}

// See simd/program.h.
std::string source_of(const Spec& spec) {
  std::ostringstream out;
  out << std::boolalpha << kLibrary
      << "using namespace lanefold;\nusing namespace lanefold::cpu::LF_ISA;\n"
      << spec.program->source << "LF_EXPORT(";
  if (is_own(spec.fold)) {
    out << "own_kernels<UserProgram, " << (spec.fold == plan::Fold::kOwnScan);
  } else {
    out << "mapping_kernels<UserProgram, Monoids<" << name_of(spec.held)
        << ", ProgramTarget>::" << name_of(spec.fold) << ", " << name_of(spec.held) << ", "
        << name_of(spec.element);
  }
  out << ", " << spec.wrapped << ", " << spec.broadcast_along << ", " << spec.broadcast_across
      << ">())\n";
  return out.str();
}

// A file in a private temporary folder, which lasts only until the library in it is loaded.
struct TemporaryFile {
  TemporaryFile() {
    if (mkdtemp(folder.data()) == nullptr) {
      throw jit::BuildError("cannot make a folder like " + folder + " for a compiled function");
    }
    path = folder + "/loops.so";
  }
  TemporaryFile(const TemporaryFile&) = delete;
  // torch exports a std::filesystem::remove_all that crashes.
  ~TemporaryFile() {
    unlink(path.c_str());
    rmdir(folder.c_str());
  }

  std::string folder = std::filesystem::temp_directory_path() / "lanefold-XXXXXX";
  std::string path;
};

const Kernels* load(const Spec& spec) {
  const std::string source = source_of(spec);
  const std::string flags = instruction_set().flags;
  const std::string key = flags + "\n" + source;
  const jit::DiskCache cache(jit::DiskCache::default_folder());
  const TemporaryFile file;
  const std::string& path = file.path;
  if (const auto binary = cache.find(key)) {
    if (!(std::ofstream(path, std::ios::binary) << *binary << std::flush)) {
      throw jit::BuildError("cannot write " + path);
    }
  } else {
    compile(source, flags, path);
    cache.keep(key, jit::contents_of(path));
  }
  return static_cast<const Kernels*>(jit::Library(path).find("lanefold_kernels"));
}

}  // namespace

const Kernels& program_kernels(const plan::Problem& problem, plan::Dtype held, bool wrapped,
                               bool gathered) {
  static auto& loaded = *new jit::Once<Spec, const Kernels*>;
  const Spec spec{problem.program,
                  problem.fold,
                  problem.element,
                  held,
                  wrapped,
                  gathered ? 0 : broadcast_over(problem, problem.axis),
                  broadcast_over(problem, problem.kept)};
  return *loaded.get(spec, [&] { return load(spec); });
}

}  // namespace lanefold::cpu
