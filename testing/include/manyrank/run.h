#pragma once

// Runs NCCL code on virtual ranks, inside one test program.

#include <cuda_runtime.h>
#include <nccl.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "manyrank/options.h"

namespace manyrank {

namespace sim {
class Context;
}
namespace dropin {
class Session;
}

// One rank. Its device is selected, and it has a stream and a communicator over all ranks.
// After a finding, NCCL and CUDA calls return errors, and the members here unwind the rank.
class Rank {
 public:
  Rank(dropin::Session& session, int index, int size, const ncclUniqueId& id);
  Rank(const Rank&) = delete;
  Rank& operator=(const Rank&) = delete;

  // The rank that this thread or fiber is running, if any.
  static const Rank* current();

  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int node() const;
  [[nodiscard]] int device() const;
  [[nodiscard]] ncclComm_t comm() const { return comm_; }
  [[nodiscard]] cudaStream_t stream() const { return stream_; }
  // Whether a call of this rank has failed because a finding ended the job.
  [[nodiscard]] bool is_aborted() const;

  // Waits for stream().
  void synchronize() const;

  // A copy in device memory, which lasts until the run ends or cudaFree.
  template <typename T>
  [[nodiscard, gnu::always_inline]] T* upload(const std::vector<T>& values) const {
    return static_cast<T*>(upload_bytes(values.data(), values.size() * sizeof(T)));
  }
  // Waits for stream(), then copies from device memory.
  template <typename T>
  [[nodiscard, gnu::always_inline]] std::vector<T> download(const T* pointer,
                                                            std::size_t count) const {
    std::vector<T> values(count);
    synchronize();
    download_bytes(values.data(), pointer, count * sizeof(T));
    return values;
  }

  // Makes a fault strike this rank at its `at`-th NCCL call, or allocation, from now.
  void inject(Fault::Kind kind, std::uint64_t at = 1) const;
  // Ends the job with a rank-failed finding.
  void fail(const std::string& error, const std::string& file = {}, int line = 0) const;
  // For manyrank's own C++ interfaces, such as fakecomm::Communicator.
  [[nodiscard]] sim::Context& context() const;

 private:
  void* upload_bytes(const void* from, std::size_t size) const;
  void download_bytes(void* to, const void* from, std::size_t size) const;

  dropin::Session& session_;
  int index_;
  int size_;
  ncclComm_t comm_ = nullptr;
  cudaStream_t stream_ = nullptr;
};

// Runs `body` on each rank and returns once all have ended. An exception that leaves it becomes a
// rank-failed finding. Throws std::invalid_argument for options that make no sense.
Report run(const Options& options, const std::function<void(Rank&)>& body);

}  // namespace manyrank
