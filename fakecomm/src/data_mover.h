#pragma once

#include <memory>
#include <span>
#include <vector>

#include "manyrank/fakecomm/plan.h"
#include "party.h"

namespace manyrank::fakecomm {

// Touches the bytes of matched calls, wherever they lie. In host memory the work is done when a
// function returns. On the card it is queued.
class DataMover {
 public:
  // Chooses by where one context's memory lies, which is the same for all contexts of a job.
  static std::unique_ptr<DataMover> make(const sim::AddressSpace* memory);

  virtual ~DataMover() = default;

  virtual void copy(std::span<const std::byte> from, std::byte* to) = 0;
  virtual void poison(std::span<std::byte> bytes) = 0;
  // An all-reduce, a reduce or a reduce-scatter. Returns the ranks whose result is known to have
  // overflowed. Throws UnsupportedOrder.
  virtual std::vector<int> reduce(std::span<const Party> parties, const Plan& plan) = 0;
};

std::unique_ptr<DataMover> make_host_mover();

}  // namespace manyrank::fakecomm
