#include "device/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "device/cuda_graph.h"
#include "device/runtime.h"

namespace manyrank::pytorch {
namespace {

constexpr std::uint64_t kOffsetStep = 4;

bool is_capturing() {
  return CudaGraph::may_capture() && CudaGraph::capturing(current_stream(-1)) != nullptr;
}

void refuse_in_capture(const char* attempt) {
  TORCH_CHECK(!is_capturing(), "Cannot ", attempt, " during CUDA graph capture");
}

class DeviceGenerator final : public c10::GeneratorImpl {
 public:
  explicit DeviceGenerator(c10::DeviceIndex device)
      : GeneratorImpl(c10::Device(c10::kCUDA, device),
                      c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  void set_current_seed(std::uint64_t seed) override {
    if (seed != state_->seed) refuse_in_capture("change a generator's seed");
    if (!is_capturing()) *state_ = {seed, 0};
  }
  std::uint64_t current_seed() const override { return state_->seed; }
  void set_offset(std::uint64_t offset) override {
    refuse_in_capture("set a generator's offset");
    TORCH_CHECK(offset % kOffsetStep == 0, "offset must be a multiple of 4");
    state_->offset = offset;
  }
  std::uint64_t get_offset() const override {
    refuse_in_capture("get a generator's offset");
    return state_->offset;
  }
  std::uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(/*is_cuda=*/true));
    return state_->seed;
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State), "RNG state is wrong size");
    State given;
    std::memcpy(&given, bytes.data(), sizeof(State));
    if (given.seed != state_->seed) refuse_in_capture("change a generator's seed");
    *state_ = given;
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), state_.get(), sizeof(State));
    return bytes.getIntrusivePtr();
  }

  // These two share the state and do not copy it, so a draw from either generator advances both.
  void graphsafe_set_state(const c10::intrusive_ptr<c10::GeneratorImpl>& other) override {
    TORCH_CHECK(other->device().is_cuda(), "Expected a CUDA Generator");
    state_ = static_cast<const DeviceGenerator&>(*other).state_;
  }
  c10::intrusive_ptr<c10::GeneratorImpl> graphsafe_get_state() const override {
    auto alias = c10::make_intrusive<DeviceGenerator>(device_.index());
    alias->state_ = state_;
    return alias;
  }

  const PhiloxState* state() const { return state_.get(); }

  PhiloxState advance(std::uint64_t words) {
    const std::lock_guard lock(mutex_);
    return std::exchange(*state_, {state_->seed, state_->offset + words});
  }

 private:
  using State = PhiloxState;

  DeviceGenerator* clone_impl() const override {
    auto* const copy = new DeviceGenerator(device_.index());
    *copy->state_ = *state_;
    return copy;
  }

  std::shared_ptr<State> state_ = std::make_shared<State>(State{c10::default_rng_seed_val, 0});
};

}  // namespace

at::Generator new_generator(c10::DeviceIndex device) {
  refuse_in_capture("make a new CUDA generator");
  return at::make_generator<DeviceGenerator>(device);
}

const at::Generator& default_generator(c10::DeviceIndex device) {
  RankGlobals& globals = rank_globals();
  const std::lock_guard lock(globals.mutex);
  globals.generators.reserve(sim::kMaxDevicesPerNode);  // references must stay valid
  while (std::ssize(globals.generators) < device_count()) {
    const auto index = static_cast<c10::DeviceIndex>(globals.generators.size());
    globals.generators.emplace_back(new_generator(index)).seed();
  }
  return globals.generators.at(resolve_device(device));
}

PhiloxState reserve_words(const at::Generator& generator, std::uint64_t words) {
  TORCH_CHECK(generator.device().is_cuda(),
              "Expected a 'cuda' device type for generator but found '", generator.device().type(),
              "'");
  return generator.get<DeviceGenerator>()->advance(words);
}

const void* state_identity(const at::Generator& generator) {
  return generator.get<DeviceGenerator>()->state();
}

// The output function of SplitMix64 makes the seed, so that neighbouring states give unrelated
// ones.
at::Generator draw_cpu_generator(const at::Generator& generator) {
  const PhiloxState state = reserve_words(generator, kOffsetStep);
  std::uint64_t mixed = state.seed + 0x9E3779B97F4A7C15U * (state.offset + kOffsetStep);
  mixed = (mixed ^ (mixed >> 30U)) * 0xBF58476D1CE4E5B9U;
  mixed = (mixed ^ (mixed >> 27U)) * 0x94D049BB133111EBU;
  return at::detail::createCPUGenerator(mixed ^ (mixed >> 31U));
}

}  // namespace manyrank::pytorch
