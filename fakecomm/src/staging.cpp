#include "manyrank/fakecomm/staging.h"

#include <algorithm>

#include "manyrank/kernels/ring.h"
#include "manyrank/sim/access_search.h"
#include "manyrank/sim/device_memory.h"

namespace manyrank::fakecomm {

Staging::Staging(sim::Heap& heap, std::vector<sim::Access> accesses)
    : heap_(heap), accesses_(std::move(accesses)) {
  std::erase_if(accesses_, [](const sim::Access& access) { return access.size == 0; });
  std::ranges::sort(accesses_, {}, &sim::Access::begin);
  std::uint64_t end = 0;
  std::size_t size = 1;
  for (const sim::Access& access : accesses_) {
    const auto begin = static_cast<std::uint64_t>(access.begin);
    if (begin > end) {
      size += (begin - size) % kernels::kPackBytes;  // keeps its alignment
      stretches_.push_back({access.begin, size});
      end = begin;
    }
    size += std::max(end, begin + access.size) - end;
    end = std::max(end, begin + access.size);
  }
  size = sim::Heap::rounded(size);
  std::byte* const block = heap.allocate(size);
  if (block == nullptr) throw sim::OutOfMemory("There is no host memory to stage a call in.");
  block_ = {block, size};
}

Staging::~Staging() { heap_.free(block_.data(), block_.size()); }

sim::Address Staging::staged(sim::Address original) const {
  const auto after = std::ranges::upper_bound(stretches_, original, {}, &Stretch::begin);
  if (after == stretches_.begin()) return original;  // of no bytes
  const auto [begin, offset] = *std::prev(after);
  return sim::address_of(block_.data() + offset) +
         (static_cast<std::uint64_t>(original) - static_cast<std::uint64_t>(begin));
}

void Staging::fetch(const Copy& copy) const {
  for (const sim::Access& access : accesses_) {
    if (!access.writes)
      copy(pointer_at(staged(access.begin)), pointer_at(access.begin), access.size);
  }
}

void Staging::land(const Copy& copy) const {
  for (const sim::Access& access : accesses_) {
    if (access.writes)
      copy(pointer_at(access.begin), pointer_at(staged(access.begin)), access.size);
  }
}

bool Staging::has_output() const { return std::ranges::any_of(accesses_, &sim::Access::writes); }

bool Staging::changes(std::span<const sim::Access> accesses) const {
  std::vector<sim::Access> written;
  std::ranges::copy_if(accesses_, std::back_inserter(written), &sim::Access::writes);
  return sim::conflict(accesses, sim::sorted_for_search(std::move(written)));
}

}  // namespace manyrank::fakecomm
