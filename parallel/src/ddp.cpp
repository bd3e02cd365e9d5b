// Gradients are summed a bucket at a time, while backward still computes the others.

#include <deque>
#include <ranges>

#include "flat.h"
#include "gradient_hook.h"

namespace manyrank::parallel {
namespace {

class Ddp final : public DataParallel {
 public:
  Ddp(Group group, const std::vector<Unit>& units, DdpOptions options)
      : group_(std::move(group)), options_(options) {
    require(options.backward_passes > 0, "a step needs at least 1 backward pass, not ",
            options.backward_passes);
    for (const Unit& unit : units) parameters_.insert(parameters_.end(), unit.begin(), unit.end());
    require(!parameters_.empty(), "there are no parameters to train");
    // Backward reaches the last parameters first.
    for (const Parameter& parameter : parameters_ | std::views::reverse) add(parameter);
    const at::NoGradGuard no_grad;
    for (const Bucket& bucket : buckets_) {
      const at::Tensor values = bucket.flat.values(bucket.flat.size());
      group_.broadcast(values, 0).wait();
      for (std::size_t i = 0; i < bucket.passes.size(); ++i) {
        bucket.flat.parameters()[i].tensor.copy_(bucket.flat.view(values, i));
      }
    }
  }

  at::Tensor run(std::size_t /*unit*/, const std::function<at::Tensor()>& forward) override {
    return forward();
  }

  void finish_backward() override {
    while (launched_ < buckets_.size()) launch_next();
    launched_ = 0;
    for (Bucket& bucket : buckets_) {
      bucket.reduction.wait();
      const at::Tensor mean = std::exchange(bucket.sum, {}).div_(group_.size());
      for (std::size_t i = 0; i < bucket.passes.size(); ++i) {
        bucket.flat.parameters()[i].tensor.mutable_grad() = bucket.flat.view(mean, i).detach();
        bucket.passes[i] = 0;
      }
      bucket.ready = 0;
    }
  }

  void finish_step() override {}

  [[nodiscard]] std::vector<at::Tensor> trainable() const override {
    std::vector<at::Tensor> tensors;
    for (const Parameter& parameter : parameters_) tensors.push_back(parameter.tensor);
    return tensors;
  }
  [[nodiscard]] std::vector<Piece> pieces() const override {
    std::vector<Piece> all;
    for (const Parameter& one : parameters_)
      all.push_back({one, 0, one.tensor.detach(), one.tensor.grad()});
    return all;
  }
  [[nodiscard]] Group shard_group() const override { return {}; }

 private:
  struct Bucket {
    Flat flat;
    std::vector<int> passes;  // that have reached each parameter in this step
    std::size_t ready = 0;    // parameters that the last pass has reached
    at::Tensor sum;
    Pending reduction;
  };

  void add(const Parameter& parameter) {
    const auto fits = [&](const Flat& flat) {
      return flat.parameters().front().tensor.dtype() == parameter.tensor.dtype() &&
             (flat.size() + parameter.tensor.numel()) * parameter.tensor.itemsize() <=
                 options_.bucket_bytes;
    };
    if (buckets_.empty() || !fits(buckets_.back().flat)) buckets_.emplace_back();
    Bucket& bucket = buckets_.back();
    hooks_.emplace_back(parameter,
                        [this, &bucket, index = bucket.passes.size()] { arrive(bucket, index); });
    bucket.flat.add(parameter);
    bucket.passes.push_back(0);
  }

  void arrive(Bucket& bucket, std::size_t index) {
    require(++bucket.passes[index] <= options_.backward_passes,
            bucket.flat.parameters()[index].name,
            " got more gradients in one step than backward_passes, which is ",
            options_.backward_passes, ". Was finish_backward() left out?");
    if (bucket.passes[index] == options_.backward_passes) ++bucket.ready;
    // Always in one order, even if the ranks' backward passes differ in theirs.
    while (launched_ < buckets_.size() &&
           buckets_[launched_].ready == buckets_[launched_].passes.size()) {
      launch_next();
    }
  }

  void launch_next() {
    Bucket& bucket = buckets_[launched_++];
    const Flat& flat = bucket.flat;
    bucket.sum = flat.gradients(flat.size(), flat.parameters().front().tensor.scalar_type());
    for (const Parameter& parameter : flat.parameters()) parameter.tensor.mutable_grad().reset();
    bucket.reduction = group_.all_reduce(bucket.sum);
  }

  Group group_;
  DdpOptions options_;
  Unit parameters_;
  std::deque<Bucket> buckets_;
  std::size_t launched_ = 0;
  std::deque<GradientHook> hooks_;
};

}  // namespace

std::unique_ptr<DataParallel> make_ddp(Group group, const std::vector<Unit>& units,
                                       DdpOptions options) {
  return std::make_unique<Ddp>(std::move(group), units, options);
}

}  // namespace manyrank::parallel
