#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

namespace manyrank::sim {

// One client of the engine: a thread rank, or a process that uses the devices.
enum class ContextId : std::uint32_t {};
// The contexts that share a verdict. World 0 is the command itself, so its verdict ends the job.
enum class WorldId : std::uint32_t {};
// One transfer of a context. Tickets rise in the order of submission.
enum class Ticket : std::uint64_t {};
// A queue of one context whose transfers run one at a time, whatever their streams. Each
// communicator is one.
enum class LaneId : std::uint32_t {};
// One blocking request of a context, which may have several threads.
enum class WaitId : std::uint64_t {};
// A Site that the context has told the engine about. Zero is the unknown site.
enum class SiteId : std::uint32_t {};
// A pointer to device memory, as its own context sees it.
enum class Address : std::uint64_t {};

inline Address address_of(const void* pointer) {
  return Address{reinterpret_cast<std::uintptr_t>(pointer)};
}
inline std::byte* pointer_at(Address address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}
inline Address operator+(Address address, std::uint64_t bytes) {
  return Address{static_cast<std::uint64_t>(address) + bytes};
}

using Bytes = std::vector<std::byte>;

struct TransferId {
  ContextId context{};
  Ticket ticket{};

  auto operator<=>(const TransferId&) const = default;
};

// The innermost line of the user's own code.
struct Site {
  std::string file;
  int line = 0;
  // If not 0, `file` is a binary and this is an address in it. Explanation looks the line up.
  std::uint64_t code_offset = 0;

  [[nodiscard]] bool known() const { return !file.empty(); }
  auto operator<=>(const Site&) const = default;
  static auto fields(auto& self) { return std::tie(self.file, self.line, self.code_offset); }
};

}  // namespace manyrank::sim
