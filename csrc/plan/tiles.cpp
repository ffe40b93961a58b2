#include "plan/tiles.h"

#include <algorithm>
#include <numeric>
#include <span>

#include "plan/access.h"
#include "plan/arithmetic.h"
#include "plan/cut.h"

namespace lanefold::plan {
namespace {

// The lengths that a run may have: in elements for a dense image, and in `unit_` for the others.
// There are few, as each length is another kernel to compile.
constexpr std::array kOddRuns{2, 3, 5, 7, 9, 13, 17, 25, 33, 45, 63};
constexpr std::array kEvenRuns{1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64};
// A run's head flags, and the flag that follows the run, must fit a 64-bit word.
constexpr int kLongestRun = 64;
// The most elements that a thread holds in registers. A reduction pays a `combine` for each batch,
// so its batches are long. A scan's are short, as it holds several values for each element.
constexpr int kScanBatch = 12;
constexpr int kReduceBatch = 33;
// A dense image's runs may end anywhere, so its scans and short reductions take smaller batches.
constexpr int kRaggedScanBatch = 8;
constexpr std::array kRaggedReduceBatches{3, 7, 13};

class Tiler {
 public:
  Tiler(KernelSpec& spec, const Problem& problem, const Device& device, int most_lines)
      : spec_(spec),
        problem_(problem),
        device_(device),
        monoid_(spec.monoid()),
        length_(problem.length()),
        inner_(problem.inner()),
        budget_(i64{device.grouping.staged_bytes} * device.grouping.threads),
        most_lines_(most_lines) {}

  // Returns whether the tile fits a block.
  bool shape() {
    choose_image();
    for (const Operand operand : problem_.operands()) choose_staging(operand);
    spec_.first_in_place = fits_lender(kFirst);
    spec_.second_in_place = problem_.zips() && fits_lender(kSecond);
    choose_run();
    choose_rounds();
    choose_batch();
    spec_.staged_lines = staged_lines();
    for (const Operand operand : problem_.operands()) {
      if (is_staged(operand)) choose_packs(operand);
    }
    choose_residents();
    return shared_bytes() + kSlackBytes <= device_.shared_bytes;
  }

 private:
  int size(Operand operand) const { return size_of(problem_.dtype[operand]); }
  bool is_staged(Operand operand) const {
    const Access access = spec_.access[operand];
    return access == kAlong || access == kAcross || access == kFlat;
  }
  bool is_in_place(Operand operand) const {
    if (!is_result(operand) || operand == kFinal) return false;
    return operand == kSecond && !is_own(problem_.fold) ? spec_.second_in_place
                                                        : spec_.first_in_place;
  }
  // Input k may lend its stage to result k.
  static Operand lender(Operand result) {
    return input_operand(result < kMoreResults ? result - kFirst : result - kMoreResults + 2);
  }
  bool fits_lender(Operand result) const {
    return is_staged(result) && is_staged(lender(result)) && size(result) == size(lender(result));
  }
  // A user's map may keep all of its inputs in registers, so more inputs make a batch shorter.
  int batch_of(int elements) const {
    return problem_.zips() ? elements : 2 * elements / (problem_.inputs + 1);
  }

  // The bytes of shared memory that one element of an operand takes.
  int slot_bytes(Operand operand) const {
    if (!is_staged(operand) || is_in_place(operand)) return 0;
    return operand == kSecond && (monoid_.traits & kIndexed) ? monoid_.index_bytes : size(operand);
  }

  // `choose_run` makes padded rows dense if their length does not divide into packs.
  void choose_image() {
    const bool narrow = inner_ <= most_lines_ && inner_ % kWarp != 0;
    spec_.image = !problem_.columns ? kPaddedRows : narrow ? kDense : kWideColumns;
    const i64 least_lines =
        inner_ <= most_lines_
            ? ceil_pow2(inner_)
            : std::min(device_.grouping.column_bytes / size(problem_.lead), most_lines_);
    largest_team_ = static_cast<int>(spec_.threads / least_lines);
  }

  // The staging decides the room for a run and so the bits, so it must not depend on addresses.
  void choose_staging(Operand operand) {
    if (!problem_.has(operand) || !problem_.follows_axis(operand)) return;
    const i64 along = problem_.axis.back().stride[operand];
    const i64 across = problem_.kept.back().stride[operand];
    const bool lines_adjoin = problem_.columns && (along == 0 || (across > 0 && across < along));
    Access& access = spec_.access[operand];
    access = lines_adjoin ? kAcross : kAlong;

    // A user's scan writes each result over an input, so all of its inputs need a stage.
    const bool optional =
        operand == kFlags || (is_input(operand) && operand != problem_.lead &&
                              !problem_.is_ahead(operand) && problem_.fold != Fold::kOwnScan);
    const bool wide = spec_.image == kWideColumns;
    const bool direct = wide && problem_.axis.rank() == 1;
    if (problem_.is_number(operand)) {
      access = kImmediate;
    } else if (optional && along == 0 && problem_.axis.rank() == 1) {
      access = kConstant;
    } else if (direct &&
               (optional ? across == 0
                         : is_result(operand) && across == 1 &&
                               size(operand) !=
                                   size(is_own(problem_.fold) ? lender(operand) : kInput))) {
      access = kDirect;
    }
    spec_.transposes |= wide && access == kAlong;
  }

  void choose_run() {
    int slot = 0;
    int padding = 0;  // the most bytes of padding in a run of one input pack
    for (const Operand operand : problem_.operands()) {
      slot += slot_bytes(operand);
      if (slot_bytes(operand) > size(problem_.lead)) padding += kPackBytes;
    }
    if (spec_.image == kPaddedRows) {
      const i64 room = std::max((device_.grouping.staged_bytes - padding) / slot, 1);
      unit_ = std::min(full_pack(problem_, problem_.lead), static_cast<int>(floor_pow2(room)));
      if (length_ % unit_ != 0) {
        spec_.image = kDense;
        unit_ = 1;
      }
    }
    const std::span<const int> runs =
        spec_.image == kDense ? std::span<const int>(kOddRuns) : kEvenRuns;

    const int longest = kLongestRun - (problem_.has(kOffsets) ? 1 : 0);
    auto run = runs.end() - 1;
    while (run != runs.begin() && (*run * unit_ > longest || !fits(*run * unit_))) --run;
    const int room = *run * unit_;
    set_run(room);
    if (length_ > position_room(spec_)) return;

    // From here on, a line fits one tile. Padded rows take the shortest run that needs no larger
    // team, short columns divide their run by four, and a dense image adapts at launch.
    if (spec_.image == kPaddedRows) {
      const i64 team = spec_.team;
      while (run != runs.begin() && team * *(run - 1) * unit_ >= length_) --run;
      set_run(*run * unit_);
    }
    while (spec_.image == kWideColumns && spec_.items / 4 >= length_) set_run(spec_.items / 4);

    // Narrow columns may fit a longer run if they keep this team, although a smaller one would do.
    if (spec_.image == kDense && problem_.columns) {
      const int team = spec_.team;
      while (run + 1 != runs.end() && *(run + 1) <= longest && fits(*(run + 1), team)) ++run;
      set_run(*run, team);
    }

    // Rows of any team size share one kernel, unless a thread has room for several rows.
    if (!problem_.columns && 2 * spec_.items > room) {
      spec_.any_team = true;
      spec_.team = largest_team_;
    }
  }

  bool fits(int items, int least_team = 1) {
    set_run(items, least_team);
    return shared_bytes() <= budget_;
  }

  void set_run(int items, int least_team = 1) {
    spec_.items = items;
    spec_.team = clamp_pow2(ceil_div(length_, items), least_team, largest_team_);
    const int most = spec_.kernel == Kernel::kScan ? kScanBatch : kReduceBatch;
    spec_.batch = std::min(items, std::max(batch_of(most), unit_));
    while (items % spec_.batch != 0 || spec_.batch % unit_ != 0) --spec_.batch;
    if (spec_.batch == 1) spec_.batch = items;
    if (spec_.kernel != Kernel::kScan) return;
    const Grouping& grouping = device_.grouping;
    const bool few = length_ <= grouping.few_tiles * position_room(spec_);
    spec_.fanout =
        std::min(std::max(few ? 1 : 2 * spec_.team, grouping.least_fanout), grouping.fanout);
    spec_.levels = 0;
    for (i64 reach = position_room(spec_); reach < length_; reach *= spec_.fanout) ++spec_.levels;
    if (spec_.levels == 0) spec_.fanout = 2;
  }

  // A thread that has a line to itself gets room for more lines. `Cut` says how many it takes.
  void choose_rounds() {
    if (spec_.image == kDense || spec_.team > 1 || length_ > spec_.items) return;
    while (2 * spec_.rounds * spec_.items <= kLongestRun && 2 * shared_bytes() <= budget_) {
      spec_.rounds *= 2;
    }
  }

  // `set_run` chose a batch that divides the run, but a dense image may not fill its run.
  void choose_batch() {
    if (spec_.image != kDense) return;
    if (spec_.kernel == Kernel::kScan) {
      spec_.batch = std::clamp(batch_of(kRaggedScanBatch), 2, spec_.items);
    } else if (spec_.any_team || spec_.team < largest_team_) {
      // Narrow columns with the largest team keep their batch, to share the kernel of longer lines.
      auto batch = kRaggedReduceBatches.begin();
      while (*batch < length_ && batch + 1 != kRaggedReduceBatches.end()) ++batch;
      // Columns already have a kernel for each team, so they skip the middle batch size.
      if (problem_.columns && length_ > kRaggedReduceBatches.front())
        batch = kRaggedReduceBatches.end() - 1;
      spec_.batch = std::min({*batch, spec_.items, batch_of(kReduceBatch)});
    }
  }

  // See `occupancy` in plan/device.h.
  int resident_sixths() const {
    using namespace occupancy;
    const int words = monoid_.state_bytes / 4;
    const bool light = monoid_.value_bytes == 4 && !(monoid_.traits & kTwoValues) && !spec_.masked;
    const Tier* const tier = std::ranges::find_if(
        kTiers, [&](Tier t) { return words <= (light ? t.most_light_words : t.most_words); });
    int sixths = tier != std::end(kTiers) ? tier->sixths : kBeyondTiers;
    if (spec_.kernel != Kernel::kScan) return sixths;

    const bool small = words <= kSmallScanWords;
    if (small && !spec_.segmented)
      sixths = words == 1 && spec_.image != kDense ? kWhole : kSmallScan;
    const bool long_indexed =
        (monoid_.traits & kIndexed) && (spec_.wide_index || spec_.items > kReduceBatch);
    // A product keeps a whole batch of results until it knows that they are sound.
    const bool long_scaled = (monoid_.traits & kScaled) && small && spec_.batch > kRaggedScanBatch;
    const bool crowded = long_indexed || long_scaled || (spec_.segmented && problem_.zips());
    return crowded ? std::max(sixths - 1, kLeastCrowded) : sixths;
  }

  // Registers are saved for no more blocks than a multiprocessor has threads and shared memory for.
  void choose_residents() {
    const i64 threads = std::min(device_.resident_threads * resident_sixths() / occupancy::kWhole,
                                 device_.multiprocessor_threads);
    const i64 room =
        device_.multiprocessor_shared_bytes / (shared_bytes() + device_.reserved_shared_bytes);
    spec_.resident = static_cast<int>(std::max<i64>(std::min(threads / spec_.threads, room), 1));
  }

  // The number of teams is a power of two, so some may have no line. Idle teams need no stage.
  int staged_lines() const {
    const i64 room = line_room(spec_);
    const bool one_slab = spec_.image == kDense && room < 2 * inner_;
    return static_cast<int>(one_slab ? round_up(inner_, ceil_div(room, 8)) : room);
  }

  // An upper bound on the size of the kernel's `Shared`.
  i64 shared_bytes() const {
    const i64 lines = line_room(spec_);
    i64 bytes =
        (problem_.columns && spec_.team > 1 ? spec_.threads : kWarp / 2) * monoid_.state_bytes;
    if (spec_.kernel != Kernel::kScan) bytes += spec_.threads / kWarp * monoid_.state_bytes;
    if (spec_.levels > 0) bytes += lines * (spec_.levels + 1) * monoid_.state_bytes;
    for (const Operand operand : problem_.operands()) {
      const int slot = slot_bytes(operand);
      if (slot == 0) continue;
      const int wide = std::gcd(spec_.batch, kPackBytes / slot);
      const int run = spec_.image == kPaddedRows ? (spec_.items / wide | 1) * wide : spec_.items;
      bytes +=
          i64{spec_.team} * run * (staged_lines() * slot + (spec_.transposes ? kPackBytes : 0));
    }
    return bytes;
  }

  // This is the only choice that may depend on an operand's address.
  void choose_packs(Operand operand) {
    Access& access = spec_.access[operand];
    int pack = full_pack(problem_, operand);
    const auto halve_until_aligned = [&](const Dim& dim) {
      while (pack > 1 && !has_aligned_packs(problem_, dim, operand, pack)) pack /= 2;
    };
    if (spec_.image == kPaddedRows && !problem_.is_ahead(operand)) {
      pack = std::gcd(pack, spec_.batch);
      halve_until_aligned(problem_.axis.back());
    } else if (spec_.image == kWideColumns && access == kAcross) {
      pack = std::gcd(pack, spec_.threads / spec_.team);
      halve_until_aligned(problem_.kept.back());
    } else if (spec_.image == kDense && !problem_.is_ahead(operand) &&
               is_dense(problem_, operand)) {
      access = kFlat;
      // A result that overwrites an input's stage can move in packs only if both are aligned alike.
      const auto aligned = [&](Operand input) {
        return is_dense(problem_, input) && phase(problem_, input) == phase(problem_, operand);
      };
      if (is_in_place(operand) && !aligned(lender(operand))) pack = 1;
    } else {
      pack = 1;
    }
    spec_.pack[operand] = static_cast<u8>(pack);
  }

  KernelSpec& spec_;
  const Problem& problem_;
  const Device& device_;
  MonoidInfo monoid_;
  i64 length_;
  i64 inner_;
  i64 budget_;
  int most_lines_;  // the most interleaved lines that a tile takes whole
  int largest_team_ = 1;
  int unit_ = 1;  // a run's length is a multiple of this
};

}  // namespace

// Elements of many fields may need a smaller block.
void shape_tile(KernelSpec& spec, const Problem& problem, const Device& device) {
  KernelSpec blank = spec;
  for (int lines = kNarrowInner; !Tiler(spec, problem, device, lines).shape() && lines > 1;
       lines /= 2) {
    blank.threads = std::max(blank.threads / 2, 2 * kWarp);
    spec = blank;
  }
}

}  // namespace lanefold::plan
