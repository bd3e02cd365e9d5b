#pragma once

#include <algorithm>
#include <bit>
#include <vector>

#include "hosts/channel.h"
#include "manyrank/sim/device_memory.h"
#include "manyrank/sim/engine.h"
#include "manyrank/sim/link.h"
#include "manyrank/sim/os.h"

namespace manyrank::sim {

// Another process's heap, mapped here only as far as transfers have reached: the address space
// would not hold every rank's whole reservation.
class RemoteSpace final : public AddressSpace {
 public:
  RemoteSpace(os::Fd file, const Hello& hello)
      : file_(std::move(file)), base_(hello.heap_base), size_(hello.heap_size) {
    views_.emplace_back(file_, std::min<std::size_t>(kFirstView, size_));
  }

  std::byte* resolve(Address address, std::size_t size) override {
    const auto offset = static_cast<std::uint64_t>(address) - static_cast<std::uint64_t>(base_);
    if (offset < kHeapHeader || offset > size_ || size > size_ - offset) return nullptr;
    // Older views stay, because pointers into them may be in use. Sizes double, so they are few.
    if (offset + size > views_.back().size()) {
      views_.emplace_back(file_, std::min(std::bit_ceil(offset + size), size_));
    }
    return views_.back().data() + offset;
  }

  // What the process has charged to each device of its node.
  [[nodiscard]] Ledger usage(std::size_t devices) const {
    return {reinterpret_cast<std::atomic<std::int64_t>*>(views_.front().data()), devices};
  }

  [[nodiscard]] SharedCounters& counters() const {
    return *reinterpret_cast<SharedCounters*>(views_.front().data() + kCountersOffset);
  }

  [[nodiscard]] std::string stack() const {
    const auto* const text = reinterpret_cast<const char*>(views_.front().data()) + kStackOffset;
    return {text, strnlen(text, kHeapHeader - kStackOffset)};
  }

 private:
  static constexpr std::size_t kFirstView = std::size_t{1} << 30U;

  os::Fd file_;
  Address base_;
  std::uint64_t size_;
  std::vector<os::Mapping> views_;
};

}  // namespace manyrank::sim
