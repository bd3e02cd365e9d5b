#pragma once

// What passes between a process rank and the JobServer: a Hello, a Welcome, then requests one way
// and replies the other.

#include <cstring>
#include <optional>

#include "manyrank/sim/controls.h"
#include "manyrank/sim/os.h"
#include "manyrank/sim/topology.h"
#include "manyrank/sim/wire.h"

namespace manyrank::sim {

// Comes with the descriptor of the sender's heap, which begins with its own Ledger.
struct Hello {
  // In place of a seat. Such a process sends no heap, and then only TestRequests.
  static constexpr int kTestRunner = -2;

  int node = 0;
  int seat = -1;
  Address heap_base{};
  std::uint64_t heap_size = 0;
  int process = 0;
};

// See TestRunner. Each is answered with a string.
struct BeginTest {
  std::string id;
  std::vector<std::string> excused;
  static auto fields(auto& self) { return std::tie(self.id, self.excused); }
};
struct FailTest {
  Site site;
  std::string error;
  static auto fields(auto& self) { return std::tie(self.site, self.error); }
};
struct ReportTest {};
using TestRequest = std::variant<BeginTest, FailTest, ReportTest>;

// Comes with the descriptor of the job's Ledger, all nodes in a row.
struct Welcome {
  Topology topology;
  Controls controls;
  static auto fields(auto& self) { return std::tie(self.topology, self.controls); }
};

// After the Ledger come the SharedCounters, and room for the text of a stack.
inline constexpr std::size_t kCountersOffset = 2048;
inline constexpr std::size_t kStackOffset = 4096;
inline constexpr std::size_t kHeapHeader = std::size_t{1} << 20U;
static_assert(kMaxDevicesPerNode * sizeof(std::int64_t) <= kCountersOffset);

// Whole messages over a stream socket. One thread may send while another reads.
class Channel {
 public:
  explicit Channel(os::Fd socket) : socket_(std::move(socket)) {}

  [[nodiscard]] int fd() const { return socket_.get(); }

  // False if the peer is gone.
  template <typename T>
  bool send(const T& message, const os::Fd& attachment = {}) {
    return os::send(socket_, wire::encode(wire::encode(message)), attachment);
  }

  // Takes in what has arrived, without blocking. False once the peer is gone.
  bool fill() {
    buffer_.erase(buffer_.begin(), buffer_.begin() + static_cast<std::ptrdiff_t>(consumed_));
    consumed_ = 0;
    return os::receive(socket_, buffer_, attachment_);
  }

  template <typename T>
  std::optional<T> next() {
    const auto rest = std::span(buffer_).subspan(consumed_);
    std::size_t size = 0;
    if (rest.size() < sizeof(size)) return std::nullopt;
    std::memcpy(&size, rest.data(), sizeof(size));
    if (rest.size() - sizeof(size) < size) return std::nullopt;
    consumed_ += sizeof(size) + size;
    return wire::decode<T>(rest.subspan(sizeof(size), size));
  }

  os::Fd take_attachment() { return std::move(attachment_); }

 private:
  os::Fd socket_;
  Bytes buffer_;
  std::size_t consumed_ = 0;
  os::Fd attachment_;
};

}  // namespace manyrank::sim
