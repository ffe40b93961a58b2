#include "gpu/kernel_set.h"

#include "gpu/source.h"
#include "plan/stand_in.h"

namespace lanefold::gpu {
namespace {

// A new number here retires the verdicts on disk, as a change to the check itself must.
constexpr std::string_view kCheckEdition = "// Known-answer check 2\n";

}  // namespace

void KernelSet::vet(Runtime& runtime, Stream stream,
                    const std::function<Verdict(const plan::KernelSpecs&)>& check) {
  const std::scoped_lock lock(mutex_);
  if (!verdict_) {
    const plan::KernelSpecs examined = plan::with_stand_in(specs);
    std::string source = std::string(kCheckEdition).append(runtime.library());
    for (const plan::KernelSpec& spec : examined) source += entry_source(spec);
    verdict_ = runtime.recall_verdict(source);
    if (!verdict_) {
      if (runtime.is_capturing(stream)) return;
      Verdict found;
      runtime.beside_captures([&] { found = check(examined); });
      if (found) runtime.keep_verdict(source, *found);
      verdict_ = found.value_or("");
    }
  }
  if (!verdict_->empty())
    throw jit::BuildError(kernel_name(plan::main_kernel(specs)) + " " + *verdict_);
  admitted_ = true;
}

}  // namespace lanefold::gpu
