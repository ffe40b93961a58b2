#include "ops/kernel_stack.h"

namespace lanefold::ops {
namespace {

// Torch shows only the top of a stack. To see further by taking our kernel off would race with
// running calls, and break any library that has saved it. So this reads two private members, which
// C++ lets an explicit instantiation name. A torch that lacks them fails to compile.
const auto& stacks_of(const c10::OperatorHandle& handle);

template <auto kDefinition, auto kStacks>
struct Access {
  friend const auto& stacks_of(const c10::OperatorHandle& handle) {
    return (handle.*kDefinition)->op.*kStacks;
  }
};
template struct Access<&c10::OperatorHandle::operatorDef_, &c10::impl::OperatorEntry::kernels_>;

}  // namespace

const c10::KernelFunction& top_kernel(const c10::OperatorHandle& handle, c10::DispatchKey key) {
  return stacks_of(handle).at(key).front().kernel;
}

const c10::KernelFunction* kernel_under(const c10::KernelFunction& kernel,
                                        const c10::OperatorHandle& handle, c10::DispatchKey key) {
  const auto& stack = stacks_of(handle).at(key);
  auto entry = stack.begin();
  while (&entry->kernel != &kernel) ++entry;
  if (++entry != stack.end()) return &entry->kernel;
  // The dispatcher tries these in this order.
  for (const c10::DispatchKey alias :
       {c10::DispatchKey::CompositeExplicitAutogradNonFunctional,
        c10::DispatchKey::CompositeExplicitAutograd, c10::DispatchKey::CompositeImplicitAutograd}) {
    if (handle.hasKernelForDispatchKey(alias)) return &top_kernel(handle, alias);
  }
  return nullptr;
}

}  // namespace lanefold::ops
