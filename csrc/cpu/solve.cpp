// The CPU's schedules. A thread streams whole groups, or the threads split each group's chunks.
// Both fold the totals of chunks from left to right, so both give the same bits.
#include "cpu/solve.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "cpu/host.h"
#include "cpu/walker.h"
#include "plan/arithmetic.h"

namespace lanefold::cpu {
namespace {

constexpr i64 kSlicesPerThread = 8;

// Calls `task(walker, index)` for every index below `count`.
template <class Task>
void for_each_task(const Partition& partition, i64 count, Task task) {
  const auto work = [&](i64 begin, i64 end) {
    Walker walker(partition);
    for (i64 index = begin; index < end; ++index) task(walker, index);
  };
  if (partition.threads == 1 || count == 1) return work(0, count);
  parallel_for(count, partition.threads, std::cref(work));
}

// Positions that fold together: a whole line, or one segment of it. Chunks count from its start.
class Span {
 public:
  explicit Span(const Partition& partition)
      : partition_(partition), end_(partition.length), chunks_(partition.chunks) {}

  Span(const Partition& partition, i64 segment) : partition_(partition), segment_(segment) {
    const plan::Problem& problem = partition.problem;
    const i64 length = problem.offset(segment + 1) - problem.offset(segment);
    begin_ =
        problem.reverse ? partition.length - problem.offset(segment + 1) : problem.offset(segment);
    end_ = begin_ + length;
    chunks_ = length <= partition.chunk ? 1 : plan::ceil_div(length, partition.chunk);
  }

  i64 length() const { return end_ - begin_; }
  bool can_split() const { return chunks_ > 1; }

  void stream(Walker& walker, const Group& group) const {
    GroupStates& total = walker.total();
    if (partition_.problem.is_scan()) return scan_chunks(walker, group, 0, chunks_, total);
    GroupStates& next = walker.running();
    fold_chunk(walker, group, 0, total);
    for (i64 chunk = 1; chunk < chunks_; ++chunk) {
      fold_chunk(walker, group, chunk, next);
      partition_.kernels.merge(&total, &next, group.states);
    }
    walker.finish(group, segment_, &total);
  }

  void stream() const {
    for_each_task(partition_, partition_.groups,
                  [&](Walker& walker, i64 index) { stream(walker, partition_.group(index)); });
  }

  // First totals the chunks in parallel. A scan then rescans in shares, each from the total of the
  // chunks before it. A reduction has one empty last share, which only writes the results.
  void split() const {
    const bool scan = partition_.problem.is_scan();
    const i64 even = partition_.threads / std::gcd<i64>(partition_.threads, partition_.groups);
    const i64 shares = scan ? std::min(even, chunks_) : 1;
    const auto share_start = [&](i64 share) { return scan ? share * chunks_ / shares : chunks_; };
    const ChunkTotals totals(*this, share_start(shares - 1));
    for_each_task(partition_, partition_.groups * shares, [&](Walker& walker, i64 task) {
      const Group group = partition_.group(task / shares);
      const i64 first = share_start(task % shares);
      GroupStates& carry = walker.total();
      if (first > 0) totals.sum(task / shares, first, carry);
      if (!scan) return walker.finish(group, segment_, &carry);
      scan_chunks(walker, group, first, share_start(task % shares + 1), carry);
    });
  }

 private:
  // The totals of every group's first `chunks` chunks.
  class ChunkTotals {
   public:
    ChunkTotals(const Span& span, i64 chunks)
        : partition_(span.partition_),
          chunks_(chunks),
          bytes_(partition_.group(0).states * partition_.kernels.state_bytes),
          scratch_(partition_.groups * chunks * bytes_) {
      const bool columns = partition_.columns;
      for_each_task(partition_, partition_.groups * chunks, [&](Walker& walker, i64 task) {
        // Neighbouring groups of columns share pages, so they stay on one thread.
        const i64 group = columns ? task % partition_.groups : task / chunks;
        const i64 chunk = columns ? task / partition_.groups : task % chunks;
        GroupStates& total = walker.total();
        span.fold_chunk(walker, partition_.group(group), chunk, total);
        std::memcpy(at(group, chunk), &total, bytes_);
      });
    }

    // The total of a group's first `count` chunks. `count` must be positive.
    void sum(i64 group, i64 count, GroupStates& total) const {
      const i64 states = partition_.group(group).states;
      std::memcpy(&total, at(group, 0), bytes_);
      for (i64 chunk = 1; chunk < count; ++chunk) {
        partition_.kernels.merge(&total, at(group, chunk), states);
      }
    }

   private:
    std::byte* at(i64 group, i64 chunk) const {
      return scratch_.data() + (group * chunks_ + chunk) * bytes_;
    }

    const Partition& partition_;
    i64 chunks_;
    i64 bytes_;
    Scratch scratch_;
  };

  i64 start_of(i64 chunk) const { return std::min(begin_ + chunk * partition_.chunk, end_); }

  // The initial value is part of the first chunk.
  void fold_chunk(Walker& walker, const Group& group, i64 chunk, GroupStates& total) const {
    chunk == 0 ? walker.initialise(group, segment_, &total)
               : partition_.kernels.clear(&total, group.states);
    walker.fold(group, start_of(chunk), start_of(chunk + 1), &total);
  }

  // Scans the chunks in [first, last). If first > 0, `carry` must be the total of earlier chunks.
  void scan_chunks(Walker& walker, const Group& group, i64 first, i64 last,
                   GroupStates& carry) const {
    const Kernels& kernels = partition_.kernels;
    if (partition_.rows_stand_alone() && chunks_ == 1 && length() <= partition_.tile_length) {
      return walker.scan(group, begin_, end_, nullptr, nullptr);
    }
    if (first == 0) {
      walker.initialise(group, segment_, &carry);
      if (!partition_.is_one_chunk_of_many())
        walker.scan(group, begin_, start_of(++first), &carry, nullptr);
    }
    if (kernels.laws & kExact) {
      walker.scan(group, start_of(first), start_of(last), &carry, nullptr);
      first = last;
    }
    GroupStates& running = walker.running();
    for (i64 chunk = first; chunk < last; ++chunk) {
      kernels.clear(&running, group.states);
      walker.scan(group, start_of(chunk), start_of(chunk + 1), &running, &carry);
      kernels.merge(&carry, &running, group.states);
    }
    if (last == chunks_) walker.finish(group, segment_, &carry);
  }

  const Partition& partition_;
  i64 segment_ = 0;
  i64 begin_ = 0;
  i64 end_;
  i64 chunks_;
};

// A task takes the segments that begin in one slice of the axis. A segment that is longer than a
// slice is left to the second loop, where all threads share it.
void solve_by_segment(const Partition& partition) {
  const plan::Problem& problem = partition.problem;
  const i64 slices = partition.threads > 1 ? kSlicesPerThread * partition.threads : 1;
  const i64 slice = partition.length / slices + 1;
  const auto is_shared = [&](const Span& span) { return span.length() > slice; };
  const auto first_in = [&](i64 number) {
    return std::min(problem.first_offset_from(number * slice), problem.segments);
  };
  for_each_task(partition, partition.groups * slices, [&](Walker& walker, i64 task) {
    const Group group = partition.group(task % partition.groups);
    const i64 end = first_in(task / partition.groups + 1);
    for (i64 segment = first_in(task / partition.groups); segment < end; ++segment) {
      const Span span(partition, segment);
      if (!is_shared(span)) span.stream(walker, group);
    }
  });
  for (i64 number = 0; number < slices; ++number) {
    const i64 last = first_in(number + 1) - 1;
    if (last < first_in(number)) continue;
    const Span span(partition, last);
    if (is_shared(span)) partition.split&& span.can_split() ? span.split() : span.stream();
  }
}

void merge_states(const Partition& partition) {
  for_each_task(partition, partition.groups, [&](Walker& walker, i64 index) {
    const Group group = partition.group(index);
    walker.initialise(group, 0, &walker.total());
    walker.append_opaque(kInput, group, &walker.total());
    walker.finish(group, 0, &walker.total());
  });
}

}  // namespace

void solve(const plan::Problem& problem) {
  const Partition partition(problem);
  if (problem.merges()) return merge_states(partition);
  if (partition.by_segment) return solve_by_segment(partition);
  partition.split ? Span(partition).split() : Span(partition).stream();
}

}  // namespace lanefold::cpu
