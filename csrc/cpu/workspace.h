// The large buffers of a thread that runs the loops. They would not fit a stack: on macOS, threads
// such as autograd's have 512 KB of it.
#pragma once

#include <memory>
#include <utility>

#include "cpu/partition.h"
#include "cpu/staging.h"

namespace lanefold::cpu {

// Its pages take no memory until they are first written, and most calls write few of them.
struct Workspace {
  plan::PerOperand<Buffer> staged;
  Buffer spare;
  GroupStates total;    // the total of a line's chunks so far
  GroupStates running;  // the total of the current chunk
};

// A thread keeps one workspace from call to call, and frees it when it exits. A loan takes the
// workspace away from the thread, so a nested loan gets a new one.
class WorkspaceLoan {
 public:
  WorkspaceLoan()
      : home_(idle()),
        workspace_(home_ ? std::move(home_) : std::make_unique_for_overwrite<Workspace>()) {}
  WorkspaceLoan(const WorkspaceLoan&) = delete;
  WorkspaceLoan& operator=(const WorkspaceLoan&) = delete;
  ~WorkspaceLoan() { home_ = std::move(workspace_); }

  Workspace* operator->() const { return workspace_.get(); }

 private:
  static std::unique_ptr<Workspace>& idle() {
    thread_local std::unique_ptr<Workspace> workspace;
    return workspace;
  }

  std::unique_ptr<Workspace>& home_;
  std::unique_ptr<Workspace> workspace_;
};

}  // namespace lanefold::cpu
