#pragma once

// Runs LibTorch code on virtual CUDA devices, with ranks as threads.
//
// The first run takes over DeviceType::CUDA for the rest of the process. Nothing here links the
// stand-ins for NCCL and CUDA, so a program that never calls it can still use real GPUs.

#include <functional>
#include <map>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "manyrank/options.h"
#include "manyrank/tensor_recorder.h"

namespace manyrank {

// One rank. Its device is the thread's current one.
class TorchRank {
 public:
  TorchRank(int index, int size, c10::Device device)
      : index_(index), size_(size), device_(device) {}

  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] c10::Device device() const { return device_; }

  // A new "nccl" backend of these ranks, which include this one. Only they call it.
  c10::intrusive_ptr<c10d::Backend> new_group(const std::vector<int>& ranks);
  // One of all ranks, made at first need.
  const c10::intrusive_ptr<c10d::Backend>& world();

  // Threads share the CPU's random generator. This seeds it and the device's, and keeps other
  // ranks' calls out while `build` runs, so `build` must not wait for them.
  void with_seed(std::uint64_t seed, const std::function<void()>& build) const;

  // Makes a fault strike this rank at its `at`-th NCCL call, or allocation, from now.
  void inject(Fault::Kind kind, std::uint64_t at = 1) const;

  // Bytes of this rank's tensors, now and at most since the last reset.
  [[nodiscard]] std::int64_t memory_allocated() const;
  [[nodiscard]] std::int64_t max_memory_allocated() const;
  void reset_peak_memory() const;

 private:
  int index_;
  int size_;
  c10::Device device_;
  std::map<std::vector<int>, int> groups_made_;
  c10::intrusive_ptr<c10d::Backend> world_;
};

// Runs `body` on each rank and returns once all have ended. An exception that leaves it becomes a
// rank-failed finding. Throws std::invalid_argument for options that make no sense.
Report run_torch(const Options& options, const std::function<void(TorchRank&)>& body);

using Training = std::function<void(TorchRank&, parity::TensorRecorder&)>;

// Runs `training` on all ranks and `reference` on one, and reports where they first differ.
Report check_parity(const Options& options, const Training& training, const Training& reference);

}  // namespace manyrank
