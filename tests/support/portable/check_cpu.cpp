// Checks the CPU back end against serial loops, with no torch, so that it can run on any processor
// that qemu has. Every fold meets every dtype in each layout, on threads with small stacks.
#include <pthread.h>

#include <cmath>
#include <cstdio>
#include <cstring>
#include <list>
#include <random>
#include <vector>

#include "cpu/compiled.h"
#include "cpu/host.h"
#include "cpu/kernels.h"
#include "cpu/solve.h"

namespace {

// A thread with a quarter of the stack that macOS gives one. The guard below the stack is so deep
// that no frame can step over it.
class SmallThread {
 public:
  explicit SmallThread(std::function<void()> work) : work_(std::move(work)) {
    const auto start = [](void* self) -> void* {
      static_cast<SmallThread*>(self)->work_();
      return nullptr;
    };
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes) != 0 ||
        pthread_attr_setstacksize(&attributes, 128 << 10) != 0 ||
        pthread_attr_setguardsize(&attributes, 1 << 20) != 0 ||
        pthread_create(&thread_, &attributes, start, this) != 0)
      std::abort();
    pthread_attr_destroy(&attributes);
  }
  SmallThread(const SmallThread&) = delete;
  SmallThread& operator=(const SmallThread&) = delete;
  ~SmallThread() { pthread_join(thread_, nullptr); }

 private:
  std::function<void()> work_;
  pthread_t thread_{};
};

}  // namespace

namespace lanefold::cpu {

// In place of compiled.cpp and host.cpp.
const Kernels& program_kernels(const plan::Problem& /*problem*/, plan::Dtype /*held*/,
                               bool /*wrapped*/, bool /*gathered*/) {
  std::abort();
}

const InstructionSet& instruction_set() {
  static const InstructionSet set{
      "baseline",         "", baseline::scan_kernels, baseline::reduce_kernels, baseline::converter,
      baseline::transpose};
  return set;
}

int thread_count() { return 3; }

void parallel_for(i64 count, int threads, const std::function<void(i64, i64)>& work) {
  std::list<SmallThread> pool;
  for (int k = 0; k < threads; ++k)
    pool.emplace_back([&, k] { work(count * k / threads, count * (k + 1) / threads); });
}

Scratch::Scratch(i64 bytes) : data_(static_cast<std::byte*>(std::malloc(bytes)), std::free) {}

}  // namespace lanefold::cpu

namespace lanefold {
namespace {

using plan::Dtype;
using plan::Fold;

struct Shape {
  i64 outer;
  i64 length;
  i64 inner;
  // A scan then runs in reverse and has resets, and a reduction has a mask.
  bool options = false;
};

bool is_flagged(i64 position) { return position % 23 == 5; }

void convert_all(const void* from, Dtype from_dtype, void* to, Dtype to_dtype, size_t count) {
  cpu::baseline::converter(from_dtype, to_dtype)(
      static_cast<const std::byte*>(from), static_cast<std::byte*>(to), static_cast<i64>(count));
}

// The values as doubles, after a trip through `dtype` in `stored`.
void round_to(Dtype dtype, std::vector<double>& values, std::vector<double>& stored) {
  stored.resize(values.size());
  convert_all(values.data(), Dtype::kDouble, stored.data(), dtype, values.size());
  convert_all(stored.data(), dtype, values.data(), Dtype::kDouble, values.size());
}

// A serial loop's state. The values are small integers, so sums and products are exact.
struct Serial {
  Fold fold;
  double sum = 0;
  double squares = 0;
  double product = 1;
  double best = 0;
  double where = 0;
  double count = 0;
  double mapped = 0;  // for the folds below

  void append(double x, i64 position) {
    if (fold == Fold::kNormMax || fold == Fold::kNormMin) x = std::abs(x);
    const bool least = fold == Fold::kNormMin || fold == Fold::kMin || fold == Fold::kArgmin ||
                       fold == Fold::kCummin || fold == Fold::kRunningMin;
    const bool last = plan::job_of(fold) == plan::Job::kScan;
    const bool ties = x == best || (std::isnan(x) && std::isnan(best));
    if (count == 0 || (ties ? last : std::isnan(x) || (least ? x < best : x > best))) {
      best = x;
      where = static_cast<double>(position);
    }
    if (fold == Fold::kNansum) mapped += std::isnan(x) ? 0 : x;
    if (fold == Fold::kNorm0) mapped += x != 0 ? 1 : 0;
    if (fold == Fold::kNorm1) mapped += std::abs(x);
    if (fold == Fold::kLogsumexp || fold == Fold::kLogcumsumexp) mapped += std::exp(x);
    if (fold == Fold::kMinMax && (count == 0 || std::isnan(x) || x < mapped)) mapped = x;
    sum += x;
    squares += x * x;
    product *= x;
    ++count;
  }

  std::array<double, 2> results() const {
    if (fold == Fold::kCumsum || fold == Fold::kTotal || fold == Fold::kRecurrence) return {sum, 0};
    if (fold == Fold::kCumprod || fold == Fold::kProd) return {product, 0};
    if (fold == Fold::kMoments) return {squares - sum * sum / count, sum / count};
    if (fold == Fold::kNansum || fold == Fold::kNorm0 || fold == Fold::kNorm1) return {mapped, 0};
    if (fold == Fold::kLogsumexp || fold == Fold::kLogcumsumexp) return {std::log(mapped), 0};
    if (fold == Fold::kNorm2) return {std::sqrt(squares), 0};
    if (fold == Fold::kMinMax) return {mapped, best};
    return {best, where};
  }
};

std::vector<double> draw(Fold fold, Dtype dtype, i64 count) {
  static std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed)
  const bool multiplies = fold == Fold::kProd || fold == Fold::kCumprod;
  const bool is_signed = dtype != Dtype::kBool && dtype != Dtype::kByte;
  std::vector<double> values(count);
  for (double& x : values) {
    x = multiplies ? 1 : static_cast<double>(random() % (dtype == Dtype::kBool ? 2 : 100));
    if (is_signed && random() % 2 == 0) x = -x;
  }
  if (multiplies && dtype != Dtype::kBool) values[count / 3] = 3;
  if (plan::is_floating(dtype)) values[count - count / 9 - 1] = NAN;
  return values;
}

bool check(Fold solved, Dtype dtype, Shape shape) {
  // The scans for shards must give what the plain ones do.
  const Fold fold = solved == Fold::kScaledCumprod      ? Fold::kCumprod
                    : solved == Fold::kScaledRecurrence ? Fold::kRecurrence
                                                        : solved;
  const bool scan = plan::job_of(fold) == plan::Job::kScan;
  const i64 count = shape.outer * shape.length * shape.inner;
  const i64 result_length = scan ? shape.length : 1;
  const std::vector<double> drawn = draw(fold, dtype, count);
  std::vector<double> values = drawn;
  plan::PerOperand<std::vector<double>> stored;
  round_to(dtype, values, stored[kInput]);
  if (std::memcmp(values.data(), drawn.data(), count / 2 * sizeof(double)) != 0 &&
      plan::is_floating(dtype))
    return false;

  plan::Problem problem{solved, dtype};
  const cpu::InstructionSet& set = cpu::instruction_set();
  problem.dtype = (scan ? set.scan : set.reduce)(fold, dtype, false).dtype;
  const bool pair = (plan::describe(fold, dtype).traits & kIndexed) != 0 ||
                    fold == Fold::kMoments || fold == Fold::kMinMax;
  const int last = pair ? kSecond : kFirst;
  for (int operand = kInput; operand <= last; ++operand) {
    stored[operand].resize(count);
    problem.data[operand] = reinterpret_cast<std::byte*>(stored[operand].data());
  }
  if (fold == Fold::kRecurrence) {
    std::vector<double> one{1};
    const Operand gain = plan::input_operand(kGain);
    round_to(dtype, one, stored[gain]);
    problem.data[gain] = reinterpret_cast<std::byte*>(stored[gain].data());
    problem.inputs = 2;
  }
  std::vector<u8> flags(shape.length);
  for (i64 k = 0; k < shape.length; ++k) flags[k] = is_flagged(k) == scan ? 1 : 0;
  if (shape.options) problem.data[kFlags] = reinterpret_cast<std::byte*>(flags.data());
  problem.reverse = scan && shape.options;
  const i64 pitch = result_length * shape.inner;
  const i64 step = scan ? shape.inner : 0;
  problem.add_dim({shape.outer, {shape.length * shape.inner, pitch, pitch}}, false);
  plan::Dim axis{shape.length, {shape.inner, step, step}};
  axis.stride[kFlags] = shape.options ? 1 : 0;
  problem.add_dim(axis, true);
  problem.add_dim({shape.inner, {1, 1, 1}}, false);
  problem.simplify();
  cpu::solve(problem);

  for (int result = kFirst; result <= last; ++result) {
    std::vector<double> right(shape.outer * pitch);
    for (i64 line = 0; line < shape.outer * shape.inner; ++line) {
      const i64 outer = line / shape.inner;
      const i64 first = outer * pitch + line % shape.inner;
      Serial serial{fold};
      for (i64 turn = 0; turn < shape.length; ++turn) {
        const i64 k = problem.reverse ? shape.length - 1 - turn : turn;
        if (shape.options && is_flagged(k)) {
          if (!scan) continue;
          serial = {fold};
        }
        serial.append(values[(outer * shape.length + k) * shape.inner + line % shape.inner], k);
        if (scan) right[first + k * step] = serial.results()[result - kFirst];
      }
      if (!scan) right[first] = serial.results()[result - kFirst];
    }
    std::vector<double> actual(right.size());
    convert_all(stored[result].data(), problem.dtype[result], actual.data(), Dtype::kDouble,
                right.size());
    round_to(problem.dtype[result], right, stored[result]);
    const bool rounds = fold == Fold::kMoments || fold == Fold::kNorm2 ||
                        fold == Fold::kLogsumexp || fold == Fold::kLogcumsumexp;
    const double tolerance = !rounds ? 0 : plan::size_of(dtype) == 2 ? 0x1p-7 : 0x1p-22;
    for (size_t k = 0; k < right.size(); ++k) {
      const bool close =
          std::abs(actual[k] - right[k]) <= tolerance * std::max(std::abs(right[k]), 1.0);
      if (!close && actual[k] != right[k] && !(std::isnan(actual[k]) && std::isnan(right[k])))
        return false;
    }
  }
  return true;
}

int check_all() {
#define LF_FOLD(name, job, takes) std::tuple{Fold::k##name, #name, plan::Takes::k##takes},
#define LF_DTYPE(name, type) std::pair{Dtype::k##name, #name},
  int passed = 0;
  int failed = 0;
  for (const auto& [fold, fold_name, takes] : {LF_FOLDS(LF_FOLD)}) {
    for (const auto& [dtype, dtype_name] : {LF_DTYPES(LF_DTYPE)}) {
      // Pairs, adjoints and the orders that need a parameter are left to the suite.
      if (!plan::accepts(takes, dtype) || plan::part_of(dtype) != dtype || fold == Fold::kNormP ||
          fold == Fold::kAdjoint || fold == Fold::kUnboundedRecurrence ||
          fold == Fold::kUnboundedAdjoint)
        continue;
      for (const Shape shape : {Shape{1, 35001, 1},
                                {37, 2, 1},
                                {37, 11, 1},
                                {9, 131, 1},
                                {3, 45, 19},
                                {1, 17501, 2},
                                {50, 3, 3},
                                {9, 131, 1, true},
                                {3, 45, 19, true}}) {
        const bool good = check(fold, dtype, shape);
        ++(good ? passed : failed);
        if (!good)
          std::printf("%s of %s, %ld x %ld x %ld\n", fold_name, dtype_name, shape.outer,
                      shape.length, shape.inner);
      }
    }
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed == 0 ? 0 : 1;
}

}  // namespace
}  // namespace lanefold

int main() {  // NOLINT(bugprone-exception-escape)
  const SmallThread thread([] { std::exit(lanefold::check_all()); });
}
