#pragma once

#include <ATen/core/Tensor.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace manyrank::parallel {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

// A call under way. It keeps its tensors alive.
class [[nodiscard]] Pending {
 public:
  Pending() = default;
  Pending(c10::intrusive_ptr<c10d::Work> work, std::vector<at::Tensor> tensors)
      : work_(std::move(work)), tensors_(std::move(tensors)) {}

  // What follows may use the tensors. Does nothing the second time.
  void wait();

 private:
  c10::intrusive_ptr<c10d::Work> work_;
  std::vector<at::Tensor> tensors_;
};

// The calls that this library makes, over any c10d backend. Reductions are sums, and tensors
// contiguous. Peers and roots are ranks of the group.
class Group {
 public:
  // This rank alone, which needs no backend.
  Group() = default;
  explicit Group(BackendPtr backend) : backend_(std::move(backend)) {}

  [[nodiscard]] int rank() const { return backend_ ? backend_->getRank() : 0; }
  [[nodiscard]] int size() const { return backend_ ? backend_->getSize() : 1; }
  [[nodiscard]] const BackendPtr& backend() const { return backend_; }

  Pending all_reduce(const at::Tensor& tensor) const;
  Pending broadcast(const at::Tensor& tensor, int root) const;
  // `whole` is size() shards, end to end.
  Pending all_gather(at::Tensor whole, at::Tensor shard) const;
  Pending reduce_scatter(at::Tensor shard, at::Tensor whole) const;
  Pending send(const at::Tensor& tensor, int peer) const;
  Pending receive(const at::Tensor& tensor, int peer) const;

 private:
  BackendPtr backend_;
};

// A run of indices.
struct Range {
  std::int64_t begin = 0;
  std::int64_t size = 0;
};

// The share of `part` when `count` things are dealt to `parts` as evenly as they can be.
Range share_of(std::int64_t count, int part, int parts);

}  // namespace manyrank::parallel
