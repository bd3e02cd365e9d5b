#pragma once

#include <functional>
#include <span>
#include <vector>

#include "manyrank/sim/access.h"
#include "manyrank/sim/heap.h"

namespace manyrank::fakecomm {

// Copies in host memory of buffers that the engine cannot reach: those of a process on the GPU.
// Buffers that overlap still do. It must outlive the transfer that uses it.
class Staging {
 public:
  // Done when it returns.
  using Copy = std::function<void(void* to, const void* from, std::size_t size)>;

  // Throws sim::OutOfMemory.
  Staging(sim::Heap& heap, std::vector<sim::Access> accesses);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  [[nodiscard]] sim::Address staged(sim::Address original) const;
  // Brings in what is read, and takes back what is written.
  void fetch(const Copy& copy) const;
  void land(const Copy& copy) const;
  // Whether land() writes anything, and whether it writes bytes that these accesses use.
  [[nodiscard]] bool has_output() const;
  [[nodiscard]] bool changes(std::span<const sim::Access> accesses) const;

 private:
  struct Stretch {
    sim::Address begin{};
    std::size_t offset = 0;
  };

  sim::Heap& heap_;
  std::vector<sim::Access> accesses_;  // by address
  std::vector<Stretch> stretches_;
  std::span<std::byte> block_;
};

}  // namespace manyrank::fakecomm
