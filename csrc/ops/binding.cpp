#include "ops/binding.h"

#include "ops/data_checks.h"
#include "ops/devices.h"

namespace lanefold::ops {
namespace {

at::ScalarType element_of(const Call& call) {
  // A gain such as 0.99 must not be rounded to 16 bits.
  const Tensor* gain = call.request.gain;
  if (gain != nullptr && gain->scalar_type() != call.element) return at::toOpMathType(call.element);
  // Sums and products wrap, so casting the result equals casting every element.
  const at::ScalarType input = call.request.input.scalar_type();
  const bool wraps = at::isIntegralType(input, true) && at::isIntegralType(call.element, false);
  return wraps ? input : call.element;
}

void set_options(plan::Problem& problem, const Call& call, int64_t length) {
  const Request& request = call.request;
  problem.variant = call.op.variant;
  // The host would have to wait for a GPU to learn the lengths of the other shards.
  const bool knows_length = !request.is_shard || runs_on_host(request.input.device());
  problem.counts = call.op.normaliser != Normaliser::kNone && (request.selects() || !knows_length);
  problem.reverse = request.options.reverse;
  problem.exclusive = request.options.exclusive || call.fold == plan::Fold::kAdjoint;
  problem.ignores_nan = request.options.ignore_nan && at::isFloatingType(call.element);
  problem.segments = call.segments;

  const double correction = call.op.normaliser == Normaliser::kFreedom ? request.correction : 0;
  if (call.fold == plan::Fold::kNormP) {
    problem.parameter = request.order;
  } else if (problem.counts) {
    problem.parameter = correction;
  } else if (call.op.normaliser != Normaliser::kNone) {
    problem.parameter = length > 0 ? std::max(static_cast<double>(length) - correction, 0.0) : 0;
  }
}

// Turns a complex problem into a real one, which folds both parts of each number or only the first.
void fold_parts(plan::Problem& problem, bool both) {
  plan::Dim parts{2, {}};
  for (const Operand operand : problem.operands()) {
    if (problem.is_opaque(operand)) parts.stride[operand] = problem.state_words;
    const plan::Dtype part = plan::part_of(problem.dtype[operand]);
    if (std::exchange(problem.dtype[operand], part) == part) continue;
    parts.stride[operand] = problem.has(operand) ? 1 : 0;
    problem.segment_stride[operand] *= 2;
    for (plan::Dims* dims : {&problem.kept, &problem.axis}) {
      for (plan::Dim& dim : *dims) dim.stride[operand] *= 2;
    }
  }
  if (both) problem.add_dim(parts, false);
}

// The stride of x along a dim of the shape that it broadcasts to, counted from the end.
int64_t stride_from_end(const Tensor& x, int64_t dim) {
  return dim >= x.dim() || x.sizes()[x.dim() - 1 - dim] == 1 ? 0 : x.strides()[x.dim() - 1 - dim];
}

// See `Math::from_bits`.
i64 bits_of(const at::Scalar& number, plan::Dtype dtype) {
  if (!plan::is_floating(dtype)) return number.toLong();
  return dtype == plan::Dtype::kDouble ? std::bit_cast<i64>(number.toDouble())
                                       : std::bit_cast<i32>(static_cast<float>(number.toDouble()));
}

// A view of field k of each packed initial or final value. A float32 takes the low half of a word.
Tensor field_of(const Tensor& first_words, size_t k, at::ScalarType type) {
  const Tensor words =
      first_words.as_strided(first_words.sizes(), first_words.strides(), static_cast<int64_t>(k));
  return at::isFloatingType(type) ? words.unsqueeze(-1).view(type).select(-1, 0) : words;
}

class Binding {
 public:
  Binding(const Call& call, const Tensors& results, int64_t length)
      : call_(call), element_(element_of(call)), problem_{call.fold, dtype_of(element_)} {
    const Request& request = call.request;
    set_options(problem_, call, length);
    const int skipped = call.op.returns == Returns::kSecond ? 1 : 0;
    for (int k = 0; k < std::ssize(call.dtypes); ++k)
      bind(plan::result_operand(skipped + k), results[k]);
    states_ = at::TensorList(results).slice(call.dtypes.size());
    if (!states_.empty()) bind(kFinal, is_own(call.fold) ? keep(make_words()) : states_[0]);
    // Inputs come second, as asking to write moves a tensor that was copied lazily. No kernel reads
    // a real number as a complex one.
    const bool complex = at::isComplexType(element_);
    const bool has_parts = request.gain != nullptr || request.initial != nullptr;
    if (request.application != nullptr) {
      bind_program(*request.application);
    } else {
      bind(kInput, complex && has_parts && !request.input.is_complex()
                       ? keep(request.input.to(element_))
                       : request.input);
    }
    if (request.gain != nullptr) bind_recurrence(*request.gain, request.third);
    if (request.flags != nullptr) bind(kFlags, *request.flags);
    if (request.options.ignore_nan && request.input.is_floating_point() && !problem_.ignores_nan) {
      // No kernel would see the NaN once it is cast.
      const Tensor numbers = request.input.eq(request.input);
      bind(kFlags, keep(request.flags != nullptr ? numbers.logical_and(*request.flags) : numbers));
    }
    if (request.initial != nullptr) bind_initial(*request.initial);
    if (request.offsets != nullptr) bind(kOffsets, keep(request.offsets->contiguous()));
    // A kernel that reads bool takes any byte but zero as true.
    if (element_ == at::kBool && request.input.element_size() == 1 && problem_.program == nullptr) {
      problem_.dtype[kInput] = plan::Dtype::kBool;
    }
    problem_.wrapped = request.is_shard && tensors_[kFlags] != nullptr;
    type_absent_operands();

    const bool adds = call.fold == plan::Fold::kTotal || call.fold == plan::Fold::kCumsum;
    real_input_ = !tensors_[kInput]->is_complex();
    by_parts_ = complex && (adds || real_input_);
    if (by_parts_) problem_.element = plan::part_of(problem_.element);
  }

  // Leaves an operand out of the problem.
  void drop(Operand operand) {
    if (std::exchange(tensors_[operand], nullptr) == nullptr) return;
    strided_.erase(std::ranges::find(strided_, operand));
    problem_.data[operand] = nullptr;
    problem_.tensor[operand] = nullptr;
  }

  // Makes room for the opaque state of each line, which `solve` fills.
  Tensor add_total() {
    problem_.opaque |= 1U << kFinal;
    const auto [shape, options] = form_of_states();
    // The padding is cleared, as it travels to other processes.
    Tensor total = at::zeros(shape, options);
    bind_opaque(kFinal, total);
    return total;
  }

  // Reads the first `count` of the opaque states that are stacked along dim 0.
  void read_states(Operand operand, const Tensor& stacked, int64_t count) {
    bind_opaque(operand, stacked[0]);
    problem_.segments = count;
    problem_.segment_stride[operand] = count > 0 ? stacked.stride(0) : 0;
  }

  // Runs with the stacked states, of which there may be none, in place of the elements.
  void merge(const Tensor& states) {
    for (const Operand operand : problem_.operands()) {
      if (problem_.follows_axis(operand)) drop(operand);
    }
    problem_.opaque |= 1U << kInput;
    problem_.lead = kInput;
    problem_.inputs = 1;
    // A merge maps nothing, but on the CPU a program decides how wide the states are.
    if (!runs_on_host(call_.request.input.device())) problem_.program = nullptr;
    const auto [shape, options] = form_of_states();
    const int64_t count = states.defined() ? states.size(0) : 0;
    TORCH_CHECK(count == 0 || (states.sizes().slice(1) == at::IntArrayRef(shape) &&
                               states.is_contiguous() && states.options().type_equal(options)),
                call_.op.name, "(): the states of the shards are not those of this call");
    // With no states to read, the kernel still needs an address.
    read_states(kInput, count > 0 ? states : at::empty(shape, options).unsqueeze(0), count);
    if (tensors_[kInput]->numel() > 0) solve();
  }

  void solve() {
    add_dims();
    if (by_parts_) fold_parts(problem_, !real_input_);
    problem_.simplify();
    solve_on(call_.request.input.device(), problem_);
    for (size_t k = 0; is_own(call_.fold) && k < states_.size(); ++k) {
      states_[k].copy_(field_of(*tensors_[kFinal], k, states_[k].scalar_type()));
    }
    for (const Operand result : {kFirst, kFinal}) {
      if (by_parts_ && real_input_ && problem_.has(result) && !problem_.is_opaque(result)) {
        at::view_as_real(*tensors_[result]).select(-1, 1).zero_();
      }
    }
  }

 private:
  const Tensor& keep(Tensor x) { return kept_.emplace_back(std::move(x)); }

  void bind(Operand operand, const Tensor& x) {
    if (operand != kOffsets && tensors_[operand] == nullptr) strided_.push_back(operand);
    tensors_[operand] = &x;
    problem_.dtype[operand] = dtype_of(x.scalar_type());
    problem_.data[operand] = static_cast<std::byte*>(
        plan::is_result(operand) ? x.mutable_data_ptr() : const_cast<void*>(x.const_data_ptr()));
    problem_.tensor[operand] = &x;
  }

  // A complex sum has a line, and so a state, for each part of its numbers.
  int parts() const { return by_parts_ && !real_input_ ? 2 : 1; }

  std::pair<at::DimVector, at::TensorOptions> form_of_states() const {
    const Tensor& input = call_.request.input;
    const plan::StateLayout layout = state_layout(input.device(), problem_);
    at::DimVector shape = call_.end_shape(input.sizes(), call_.segments);
    shape.push_back(int64_t{layout.words} * parts());
    return {shape, input.options().dtype(scalar_type_of(layout.word))};
  }

  void bind_opaque(Operand operand, const Tensor& states) {
    problem_.opaque |= 1U << operand;
    problem_.state_words = static_cast<int>(states.size(-1)) / parts();
    bind(operand, keep(states.select(-1, 0)));
  }

  // A number travels in a GPU kernel's arguments.
  void bind_number(Operand operand, Tensor x) {
    bind(operand, keep(std::move(x)));
    problem_.tensor[operand] = nullptr;
  }

  void bind_recurrence(const Tensor& gain, const Tensor* third) {
    problem_.inputs = problem_.monoid().inputs;
    if (third != nullptr) {
      bind(plan::input_operand(kThird), *third);
      // An adjoint runs backwards, so the h that a gain multiplied lies one position ahead.
      if (call_.fold == plan::Fold::kAdjoint) problem_.ahead = 1U << plan::input_operand(kThird);
    }
    const Operand operand = plan::input_operand(kGain);
    // A number that its type cannot hold is an error.
    if (is_number(gain)) return bind_number(operand, at::scalar_tensor(gain.item(), element_));
    bind(operand,
         at::isComplexType(element_) && !gain.is_complex() ? keep(gain.to(element_)) : gain);
  }

  void bind_initial(const Tensor& initial) {
    if (is_number(initial)) return bind_number(kInitial, initial_value(call_, initial));
    bind(kInitial,
         initial.scalar_type() == call_.element ? initial : keep(initial_value(call_, initial)));
  }

  void bind_program(const Application& application) {
    const plan::Program& program = application.program;
    problem_.program = &program;
    problem_.inputs = static_cast<int>(program.inputs.size());
    problem_.results = std::max(program.results, 2);
    for (int k = 0; k < problem_.inputs; ++k) bind(plan::input_operand(k), application.inputs[k]);
    for (size_t k = 0; k < program.numbers.size(); ++k) {
      numbers_.push_back(bits_of(application.numbers[k], program.numbers[k]));
    }
    problem_.numbers = numbers_;
    choose_lead(application.inputs);
    if (application.initials.empty()) return;

    // The last field says that a state holds something.
    const Tensor& words = keep(make_words());
    field_of(words, program.fields.size() - 1, at::kLong).fill_(1);
    for (size_t k = 0; k < application.initials.size(); ++k) {
      const Tensor initial = application.initials[k].to(at::toOpMathType(call_.dtypes[k]));
      const Tensor field = field_of(words, k, initial.scalar_type());
      is_number(initial) ? field.fill_(initial.item()) : field.copy_(initial);
    }
    bind(kInitial, words);
  }

  // The first of each initial or final value's words, which are all zero.
  Tensor make_words() const {
    const Request& request = call_.request;
    at::DimVector shape = call_.end_shape(request.input.sizes(), call_.segments);
    shape.push_back(std::ssize(request.application->program.fields));
    return at::zeros(shape, request.input.options().dtype(at::kLong)).select(-1, 0);
  }

  // The input that is least broadcast leads, and then the widest. Dims ahead of the folded ones
  // only break ties, as the size of a batch must not change the bits.
  void choose_lead(at::TensorList inputs) {
    const int64_t rank = call_.request.input.dim();
    const int64_t trailing = rank - std::countr_zero(call_.folded.to_ullong());
    const auto priority = [&](const Tensor& x) {
      std::array<int64_t, 3> score{0, x.element_size(), 0};
      for (int64_t d = 0; d < rank; ++d)
        score[d < trailing ? 0 : 2] += stride_from_end(x, d) != 0 ? 1 : 0;
      return score;
    };
    problem_.lead = plan::input_operand(
        static_cast<int>(std::ranges::max_element(inputs, {}, priority) - inputs.begin()));
  }

  // A kernel's source names every operand, so each needs a type that its code compiles with.
  void type_absent_operands() {
    for (const Operand operand : problem_.operands()) {
      if (problem_.has(operand)) continue;
      const Operand like = operand != kFirst && plan::is_result(operand) ? kFirst : kInput;
      problem_.dtype[operand] = operand == kFlags ? plan::Dtype::kBool
                                : operand == kOffsets || problem_.is_packed(operand)
                                    ? plan::Dtype::kLong
                                    : problem_.dtype[like];
    }
  }

  void add_dims() {
    const at::IntArrayRef sizes = call_.request.input.sizes();
    int64_t end_dims = 0;
    for (size_t d = 0; d < sizes.size(); ++d) end_dims += call_.has_end_dim(d) ? 1 : 0;
    for (int64_t d = 0; d < std::ssize(sizes); ++d) {
      const bool has_end = call_.has_end_dim(d);
      end_dims -= has_end ? 1 : 0;
      if ((sizes[d] == 1 && call_.segments == 0) || (call_.folded[d] && problem_.merges()))
        continue;
      plan::Dim dim{sizes[d], {}};
      for (const Operand operand : strided_) {
        const Tensor* x = tensors_[operand];
        if (problem_.follows_axis(operand)) {
          dim.stride[operand] = stride_from_end(*x, std::ssize(sizes) - 1 - d);
        } else if (has_end && (!call_.folded[d] || call_.segments > 0)) {
          (call_.folded[d] ? problem_.segment_stride : dim.stride)[operand] =
              stride_from_end(*x, end_dims);
        }
      }
      problem_.add_dim(dim, call_.folded[d]);
    }
  }

  const Call& call_;
  at::ScalarType element_;
  plan::Problem problem_;
  bool real_input_;
  bool by_parts_;  // whether complex numbers are folded as real ones
  at::TensorList states_;
  c10::SmallVector<i64, 8> numbers_;
  plan::PerOperand<const Tensor*> tensors_{};
  c10::SmallVector<Operand, kOperands> strided_;
  c10::SmallVector<Tensor, kOperands> kept_;  // which never grows, and so never moves
};

}  // namespace

void fold(const Call& call, const Tensors& results) { Binding(call, results, call.length).solve(); }

Tensor fold_to_state(const Call& call, const Tensors& results) {
  Binding binding(call, results, call.length);
  binding.drop(kInitial);
  // The CPU can fold a scan without writing it. A cumsum must be grouped just as it will be when it
  // is written, though, or its total would differ from its last result.
  if (call.is_scan() && call.fold != plan::Fold::kCumsum && runs_on_host(results[0].device()))
    binding.drop(kFirst);
  Tensor total = binding.add_total();
  call.request.input.numel() > 0 ? binding.solve() : binding.merge({});
  return total;
}

Tensor merge_states(const Call& call, const Tensors& results, const Tensor& states,
                    int64_t length) {
  Binding binding(call, results, length);
  Tensor total = binding.add_total();
  binding.merge(states);
  return total;
}

Tensor merge_to_initial(const Call& call, const Tensor& states) {
  const Tensor& input = call.request.input;
  Tensor initial = allocate(call.end_shape(input.sizes(), call.segments),
                            call.accumulator(runs_on_host(input.device())), input.device());
  // No element is scanned, so the results need only their dtypes.
  Tensors results;
  for (const at::ScalarType dtype : call.dtypes)
    results.push_back(allocate({}, dtype, input.device()));
  results.push_back(initial);
  Binding(call, results, 0).merge(states);
  return initial;
}

void scan_from_state(const Call& call, const Tensors& results, const Tensor& state) {
  if (call.request.input.numel() == 0) return;
  Binding binding(call, results, call.length);
  binding.read_states(kInitial, state.unsqueeze(0), 1);
  binding.solve();
}

}  // namespace lanefold::ops
