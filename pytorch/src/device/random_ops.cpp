// PyTorch's own templates check the arguments, as they do for CUDA. The kernels here take the place
// of the CUDA kernels that those templates call.

#include "device/random_ops.h"

#ifndef AT_PER_OPERATOR_HEADERS
#define AT_PER_OPERATOR_HEADERS  // or the next header would declare every op
#endif
#include <ATen/native/DistributionTemplates.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include <numeric>

#include "device/gpu_draws.h"

namespace manyrank::pytorch {
namespace {

namespace templates = at::native::templates;
using OptionalGenerator = std::optional<at::Generator>;
using Arguments = std::vector<c10::IValue>;

// A view whose row-major order is the tensor's order in memory.
at::Tensor in_memory_order(const at::Tensor& tensor) {
  std::vector<std::int64_t> dims(tensor.dim());
  std::iota(dims.begin(), dims.end(), 0);
  std::ranges::stable_sort(dims, std::greater(), [&](auto dim) { return tensor.stride(dim); });
  return tensor.permute(dims);
}

// Lets `fill` write the view's elements in row-major order, as an array of T.
template <typename T>
void write_as(const at::Tensor& view, const std::function<void(T*)>& fill) {
  constexpr at::ScalarType kType = c10::CppTypeToScalarType<T>::value;
  const bool is_direct = view.scalar_type() == kType && view.is_contiguous();
  const at::Tensor array = is_direct ? view : at::empty(view.sizes(), kType);
  fill(array.mutable_data_ptr<T>());
  if (!is_direct) view.copy_(array);
}

template <typename T, typename Value>
void draw_into(const at::Tensor& tensor, const OptionalGenerator& generator, int per_round,
               const Value& value) {
  const PhiloxState state = reserve_rounds(generator.value(), tensor.numel(), per_round);
  write_as<T>(in_memory_order(tensor),
              [&](T* out) { fill_by_slots(out, tensor.numel(), per_round, state, value); });
}

// `value` takes a zero of the type in which a GPU draws, the words and the slot.
template <typename Value>
void draw_reals(const at::Tensor& tensor, const OptionalGenerator& generator, const Value& value) {
  const auto draw = [&]<typename Real>(Real zero) {
    draw_into<Real>(tensor, generator, kRealsPerRound<Real>,
                    [&](const Words& words, int slot) { return value(zero, words, slot); });
  };
  tensor.scalar_type() == at::kDouble ? draw(0.0) : draw(0.0F);
}

void draw_integers(const at::Tensor& tensor, const OptionalGenerator& generator, bool is_wide,
                   std::uint64_t range, std::int64_t base) {
  draw_into<std::int64_t>(tensor, generator, is_wide ? 2 : 4, [&](const Words& words, int slot) {
    const auto at = static_cast<std::size_t>(slot);
    const std::uint64_t bits =
        is_wide ? std::uint64_t{words[2 * at]} << 32U | words[2 * at + 1] : words[at];
    return static_cast<std::int64_t>((range == 0 ? bits : bits % range) + base);  // 0 is 2^64
  });
}

void require_floats(const at::Tensor& tensor, const char* kernel) {
  TORCH_CHECK_NOT_IMPLEMENTED(tensor.is_floating_point() && tensor.itemsize() > 1, '"', kernel,
                              "\" not implemented for '", tensor.scalar_type(), "'");
}

// The templates want kernels in this form, and give them a type that these have no use for.

template <typename>
struct Uniform {
  template <typename T>
  static void draw(const at::Tensor& tensor, T from, T to, const OptionalGenerator& generator) {
    using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;
    const auto range = static_cast<Real>(static_cast<T>(to - from));
    draw_into<T>(tensor, generator, kRealsPerRound<Real>, [&](const Words& words, int slot) {
      const auto value =
          static_cast<T>(std::fma(uniform_from<Real>(words, slot), range, static_cast<Real>(from)));
      return value == to ? from : value;
    });
  }
  void operator()(at::TensorIteratorBase& iterator, double from, double to,
                  const OptionalGenerator& generator) const {
    AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, iterator.dtype(), "uniform", [&] {
      draw(iterator.tensor(0), static_cast<scalar_t>(from), static_cast<scalar_t>(to), generator);
    });
  }
};

template <typename>
struct Normal {
  void operator()(const at::Tensor& tensor, double mean, double deviation,
                  const OptionalGenerator& generator) const {
    require_floats(tensor, "normal_kernel_cuda");
    at::assert_no_internal_overlap(tensor);
    draw_reals(tensor, generator, [&]<typename Real>(Real, const Words& words, int slot) {
      return std::fma(normal_from<Real>(words, slot), Real(deviation), Real(mean));
    });
  }
};

template <typename>
struct Exponential {
  void operator()(at::TensorIteratorBase& iterator, double rate,
                  const OptionalGenerator& generator) const {
    require_floats(iterator.tensor(0), "exponential_cuda");
    draw_reals(iterator.tensor(0), generator,
               [&]<typename Real>(Real, const Words& words, int slot) {
                 constexpr Real kLeast =
                     std::numeric_limits<Real>::epsilon() / 2;  // the result is never 0
                 const Real uniform = uniform_from<Real>(words, slot);
                 return -1 / Real(rate) * (uniform >= 1 - kLeast ? -kLeast : std::log(uniform));
               });
  }
};

template <typename>
struct Bernoulli {
  void operator()(const at::Tensor& tensor, double chance,
                  const OptionalGenerator& generator) const {
    draw_reals(tensor, generator, [&]<typename Real>(Real, const Words& words, int slot) {
      return Real(uniform_from<Real>(words, slot) < Real(chance));
    });
  }

  // Here each thread makes four neighbours in one round, and the offset always grows by 12.
  void operator()(const at::Tensor& tensor, const at::Tensor& given,
                  const OptionalGenerator& generator) const {
    const PhiloxState state = reserve_words(generator.value(), 12);
    TORCH_CHECK(given.is_floating_point(),
                "expected probabilities tensor to have floating type, got ", given.scalar_type());
    const at::ScalarType compared = tensor.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
    const at::Tensor chances = given.to(compared).to(at::kDouble).expand_as(tensor).contiguous();
    const auto* const chance = chances.const_data_ptr<double>();
    write_as<float>(tensor, [&](float* out) {
      Words words{};
      for (std::int64_t element = 0; element < tensor.numel(); ++element) {
        TORCH_CHECK(chance[element] >= 0 && chance[element] <= 1,
                    "bernoulli expects probabilities in [0, 1], but got ", chance[element]);
        const auto slot = static_cast<int>(element % 4);
        if (slot == 0) words = words_of(state, element / 4, 0);
        out[element] = uniform_from<float>(words, slot) <= chance[element] ? 1 : 0;
      }
    });
  }
};

template <typename>
struct IntegersInRange {
  // From 2^28 on, the remainder of one word would be too uneven.
  void operator()(at::TensorIteratorBase& iterator, std::uint64_t range, std::int64_t base,
                  const OptionalGenerator& generator) const {
    draw_integers(iterator.tensor(0), generator, range >= std::uint64_t{1} << 28U, range, base);
  }
  void operator()(at::TensorIteratorBase& iterator, const OptionalGenerator& generator) const {
    draw_integers(iterator.tensor(0), generator, /*is_wide=*/true, 0, 0);
  }
};

// From 0 to the type's largest value, or for floats to the end of their whole numbers.
template <typename>
struct IntegersOfType {
  void operator()(at::TensorIteratorBase& iterator, const OptionalGenerator& generator) const {
    AT_DISPATCH_ALL_TYPES_AND3(
        at::kHalf, at::kBFloat16, at::kBool, iterator.dtype(), "random_kernel_cuda", [&] {
          const std::uint64_t range = (std::uint64_t{1} << std::numeric_limits<scalar_t>::digits) +
                                      (std::is_integral_v<scalar_t> ? 0 : 1);
          draw_integers(iterator.tensor(0), generator, sizeof(scalar_t) == 8, range, 0);
        });
  }
};

// A GPU reads as many neighbours at once as 16 bytes, the address and the count allow.
int dropout_vector_size(const at::Tensor& input) {
  if (!input.is_non_overlapping_and_dense()) return 1;
  const auto address = reinterpret_cast<std::uintptr_t>(input.const_data_ptr());
  auto size = static_cast<int>(16 / input.itemsize());
  while (size > 1 && (address % (size * input.itemsize()) != 0 || input.numel() % size != 0)) {
    size /= 2;
  }
  return size;
}

at::Tensor dropout_mask(const at::Tensor& input, double keep, const at::Generator& generator) {
  const std::int64_t elements = input.numel();
  const PhiloxState state = reserve_rounds(generator, elements, 4);
  const double bound = input.scalar_type() == at::kDouble ? keep : static_cast<float>(keep);
  const auto is_kept = [&](const Words& words, int slot) {
    return uniform_from<float>(words, slot) < bound;
  };
  at::Tensor mask = at::empty_like(input, at::kBool);
  const int size = dropout_vector_size(input);
  if (size == 1) {
    write_as<bool>(mask, [&](bool* out) { fill_by_slots(out, elements, 4, state, is_kept); });
    return mask;
  }
  // The threads take vectors in turn. A vector takes one round, or two if it has 8 elements.
  const std::int64_t threads = threads_for(elements);
  const int rounds = (size + 3) / 4;
  auto* out = mask.mutable_data_ptr<bool>();
  for (std::int64_t vector = 0; vector < elements / size; ++vector) {
    for (int round = 0; round < rounds; ++round) {
      const Words words = words_of(state, vector % threads, vector / threads * rounds + round);
      for (int slot = 0; slot < std::min(size, 4); ++slot) *out++ = is_kept(words, slot);
    }
  }
  return mask;
}

void run_dropout(const c10::OperatorHandle& /*op*/, torch::jit::Stack& stack,
                 c10::DeviceIndex device) {
  const bool trains = torch::jit::pop(stack).toOptional<bool>().value_or(true);
  const double keep = 1 - torch::jit::pop(stack).toDouble();
  const at::Tensor input = torch::jit::pop(stack).toTensor();
  if (!trains || keep == 0 || input.numel() == 0) {
    return torch::jit::push(stack, trains ? at::empty_like(input).zero_() : input.clone(),
                            at::empty_like(input, at::kBool).fill_(!trains));
  }
  require_floats(input, "fused_dropout");
  const at::Tensor mask = dropout_mask(input, keep, default_generator(device));
  const double scale = 1 / (input.scalar_type() == at::kDouble ? keep : static_cast<float>(keep));
  torch::jit::push(stack, input.mul(mask).mul_(scale), mask);
}

// Makes a HostKernel of a function of the op's arguments, whose first is the tensor to fill.
template <auto kDraw>
void in_place(const c10::OperatorHandle& op, torch::jit::Stack& stack,
              c10::DeviceIndex /*device*/) {
  const Arguments arguments = torch::jit::pop(stack, op.schema().arguments().size());
  at::Tensor self = arguments.front().toTensor();
  kDraw(self, arguments, arguments.back().toGenerator());
  stack.emplace_back(std::move(self));
}

void draw_uniform(at::Tensor& self, const Arguments& given, const at::Generator& generator) {
  templates::uniform_impl_<Uniform, void>(self, given[1].toDouble(), given[2].toDouble(),
                                          generator);
}
void draw_normal(at::Tensor& self, const Arguments& given, const at::Generator& generator) {
  templates::normal_impl_<Normal, void>(self, given[1].toDouble(), given[2].toDouble(), generator);
}
void draw_exponential(at::Tensor& self, const Arguments& given, const at::Generator& generator) {
  templates::exponential_impl_<Exponential, void>(self, given[1].toDouble(), generator);
}
void draw_bernoulli(at::Tensor& self, const Arguments& given, const at::Generator& generator) {
  if (given[1].isTensor()) {
    templates::bernoulli_impl_<Bernoulli, void>(self, given[1].toTensor(), generator);
  } else {
    templates::bernoulli_impl_<Bernoulli, void>(self, given[1].toDouble(), generator);
  }
}
void draw_any_integer(at::Tensor& self, const Arguments& /*given*/,
                      const at::Generator& generator) {
  templates::random_impl<IntegersOfType, void>(self, generator);
}
void draw_from_to(at::Tensor& self, const Arguments& given, const at::Generator& generator) {
  templates::random_from_to_impl<IntegersInRange, void>(
      self, given[1].toInt(), given[2].toOptional<std::int64_t>(), generator);
}
void draw_below(at::Tensor& self, const Arguments& given, const at::Generator& generator) {
  templates::random_from_to_impl<IntegersInRange, void>(self, 0, given[1].toInt(), generator);
}

}  // namespace

std::map<std::string, HostKernel> random_kernels() {
  return {{"uniform_", &in_place<&draw_uniform>},
          {"normal_", &in_place<&draw_normal>},
          {"exponential_", &in_place<&draw_exponential>},
          {"bernoulli_.float", &in_place<&draw_bernoulli>},
          {"bernoulli_.Tensor", &in_place<&draw_bernoulli>},
          {"random_", &in_place<&draw_any_integer>},
          {"random_.from", &in_place<&draw_from_to>},
          {"random_.to", &in_place<&draw_below>},
          {"native_dropout", &run_dropout}};
}

}  // namespace manyrank::pytorch
