// Each unit is one flat vector, padded so that it divides evenly. A rank's share of it is its
// *shard*, which the optimizer updates. The model's parameters are views of the *whole* vector.

#include <c10/core/DeviceGuard.h>

#include <deque>
#include <set>

#include "flat.h"
#include "gradient_hook.h"

namespace manyrank::parallel {
namespace {

class ShardedUnit {
 public:
  ShardedUnit(Group group, const Unit& unit, const ZeroOptions& options)
      : group_(std::move(group)) {
    require(!unit.empty(), "a unit has no parameters");
    for (const Parameter& parameter : unit) {
      require(parameter.tensor.dtype() == unit.front().tensor.dtype(), parameter.name, " and ",
              unit.front().name, " are in one unit, but differ in type");
      flat_.add(parameter);
    }
    const std::int64_t share = (flat_.size() + group_.size() - 1) / group_.size();
    const at::Tensor values = flat_.values(share * group_.size());
    group_.broadcast(values, 0).wait();
    shard_ = values.narrow(0, group_.rank() * share, share).clone().requires_grad_();
    reduce_type_ = options.reduce_type.value_or(values.scalar_type());
    whole_ = values.to(options.compute_type.value_or(values.scalar_type()));
    // set_data leaves each parameter a version of its own, so autograd does not see a gather.
    for (std::size_t i = 0; i < unit.size(); ++i) unit[i].tensor.set_data(flat_.view(whole_, i));
  }

  [[nodiscard]] const at::Tensor& shard() const { return shard_; }
  [[nodiscard]] std::size_t parameter_count() const { return flat_.parameters().size(); }
  [[nodiscard]] bool is_released() const { return whole_.storage().nbytes() == 0; }

  // What backward has saved views the same storage, so it is the storage that must come and go.
  void release() { resize_storage(0); }

  void gather() {
    if (is_released()) resize_storage(whole_.nbytes());
    group_.all_gather(whole_, shard_.detach().to(whole_.scalar_type())).wait();
  }

  // Hands the whole gradients over, and frees them.
  void begin_reduction() {
    const at::Tensor gradients = flat_.gradients(whole_.numel(), reduce_type_);
    for (const Parameter& parameter : flat_.parameters()) parameter.tensor.mutable_grad().reset();
    sum_ = gradients.new_empty(shard_.sizes());
    reduction_ = group_.reduce_scatter(sum_, gradients);
  }

  void end_reduction() {
    reduction_.wait();
    at::Tensor mean = std::exchange(sum_, {}).to(shard_.scalar_type()).div_(group_.size());
    shard_.mutable_grad() = shard_.grad().defined() ? shard_.grad().add_(mean) : mean;
  }

  [[nodiscard]] bool has_unreduced_gradients() const {
    return std::ranges::any_of(flat_.parameters(), [](const Parameter& parameter) {
      return parameter.tensor.grad().defined();
    });
  }

  void add_pieces(std::vector<Piece>& pieces) const {
    const std::int64_t begin = group_.rank() * shard_.numel();
    for (std::size_t i = 0; i < parameter_count(); ++i) {
      const Range range = flat_.range(i);
      const std::int64_t from = std::max(range.begin, begin);
      const std::int64_t to = std::min(range.begin + range.size, begin + shard_.numel());
      if (from >= to) continue;
      const auto part = [&](const at::Tensor& of) {
        return of.defined() ? of.detach().slice(0, from - begin, to - begin) : of;
      };
      pieces.push_back(
          {flat_.parameters()[i], from - range.begin, part(shard_), part(shard_.grad())});
    }
  }

 private:
  void resize_storage(std::size_t bytes) {
    const c10::Storage& storage = whole_.storage();
    const c10::DeviceGuard on_device(whole_.device());
    storage.set_data_ptr_noswap(storage.allocator()->allocate(bytes));
    storage.set_nbytes(bytes);
  }

  Group group_;
  Flat flat_;
  at::ScalarType reduce_type_{};
  at::Tensor shard_;
  at::Tensor whole_;
  at::Tensor sum_;
  Pending reduction_;
};

class Zero final : public DataParallel {
 public:
  Zero(Group group, const std::vector<Unit>& units, const ZeroOptions& options)
      : group_(std::move(group)), stage_(options.stage), reached_(units.size()) {
    require(stage_ >= 1 && stage_ <= 3, "ZeRO has stages 1, 2 and 3, not ", stage_);
    require(!units.empty(), "there are no parameters to train");
    for (std::size_t unit = 0; unit < units.size(); ++unit) {
      for (const Parameter& parameter : units[unit]) {
        hooks_.emplace_back(parameter,
                            [this, unit, which = hooks_.size()] { arrive(unit, which); });
      }
    }
    for (const Unit& unit : units) {
      units_.emplace_back(group_, unit, options);
      if (stage_ == 3) units_.back().release();
    }
  }

  at::Tensor run(std::size_t unit, const std::function<at::Tensor()>& forward) override {
    require(unit < units_.size(), "there is no unit ", unit, " among ", units_.size());
    ShardedUnit& sharded = units_[unit];
    if (sharded.is_released()) sharded.gather();
    at::Tensor output = forward();
    if (stage_ == 3) sharded.release();
    if (!output.requires_grad()) return output;
    output.register_hook([this, unit](const at::Tensor& /*gradient*/) {
      reached_[unit].clear();
      if (units_[unit].is_released()) units_[unit].gather();
    });
    return output;
  }

  void finish_backward() override {
    for (ShardedUnit& unit : units_) {
      if (unit.has_unreduced_gradients()) reduce(unit);
    }
    end_reduction();
    for (ShardedUnit& unit : units_) {
      const at::Tensor& shard = unit.shard();
      if (!shard.grad().defined()) shard.mutable_grad() = shard.new_zeros(shard.sizes());
      if (stage_ == 3) unit.release();
    }
  }

  void finish_step() override {
    if (stage_ == 3) return;
    for (ShardedUnit& unit : units_) unit.gather();
  }

  [[nodiscard]] std::vector<at::Tensor> trainable() const override {
    std::vector<at::Tensor> shards;
    shards.reserve(units_.size());
    for (const ShardedUnit& unit : units_) shards.push_back(unit.shard());
    return shards;
  }
  [[nodiscard]] std::vector<Piece> pieces() const override {
    std::vector<Piece> all;
    for (const ShardedUnit& unit : units_) unit.add_pieces(all);
    return all;
  }
  [[nodiscard]] Group shard_group() const override { return group_; }

 private:
  // Once a pass has reached all of a unit's parameters, it needs them no more.
  void arrive(std::size_t unit, std::size_t parameter) {
    reached_[unit].insert(parameter);
    if (stage_ == 1 || reached_[unit].size() < units_[unit].parameter_count()) return;
    reached_[unit].clear();
    if (stage_ == 3) units_[unit].release();
    reduce(units_[unit]);
  }

  // One reduction at a time overlaps with backward, so that only one unit's gradients are whole.
  void reduce(ShardedUnit& unit) {
    end_reduction();
    unit.begin_reduction();
    reducing_ = &unit;
  }

  void end_reduction() {
    if (reducing_ != nullptr) std::exchange(reducing_, nullptr)->end_reduction();
  }

  Group group_;
  int stage_;
  std::deque<ShardedUnit> units_;
  std::vector<std::set<std::size_t>> reached_;  // by the current backward pass, in each unit
  ShardedUnit* reducing_ = nullptr;
  std::deque<GradientHook> hooks_;
};

}  // namespace

std::unique_ptr<DataParallel> make_zero(Group group, const std::vector<Unit>& units,
                                        ZeroOptions options) {
  return std::make_unique<Zero>(std::move(group), units, options);
}

}  // namespace manyrank::parallel
