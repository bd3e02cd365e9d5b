#include "manyrank/fakecomm/profile.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <memory>
#include <span>

namespace manyrank::fakecomm {
namespace {

using Names = std::span<const std::string_view>;

// In the order of preference, which is that of the enums.
constexpr std::array<std::string_view, 7> kAlgorithms{
    "Ring", "Tree", "PAT", "NVLS", "NVLSTree", "CollNetDirect", "CollNetChain"};
constexpr std::array<std::string_view, 3> kProtocols{"Simple", "LL", "LL128"};
constexpr std::array<std::string_view, 5> kFunctions{"AllReduce", "Reduce", "ReduceScatter",
                                                     "Broadcast", "AllGather"};
constexpr std::array<std::string_view, 3> kOrders{"nccl", "exact", "shuffled"};

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (std::size_t begin = 0; begin < text.size();) {
    const std::size_t end = std::min(text.find(separator, begin), text.size());
    if (end > begin) parts.push_back(text.substr(begin, end - begin));
    begin = end + 1;
  }
  return parts;
}

std::size_t index_of(std::string_view word, Names names, std::string_view variable) {
  const auto same = [](unsigned char a, unsigned char b) { return tolower(a) == tolower(b); };
  for (std::size_t index = 0; index < names.size(); ++index) {
    if (std::ranges::equal(word, names[index], same)) return index;
  }
  throw std::invalid_argument(
      fmt::format("{}: '{}' is none of {}", variable, word, fmt::join(names, ", ")));
}

// NCCL's list syntax, "ring,tree;allreduce:^tree": which names it allows for the op, as bits.
unsigned allowed(std::string_view list, Names names, std::string_view variable, Op op) {
  const unsigned all = (1U << names.size()) - 1;
  unsigned result = all;
  for (std::string_view entry : split(list, ';')) {
    bool applies = true;
    if (const std::size_t colon = entry.find(':'); colon != std::string_view::npos) {
      applies = static_cast<Op>(index_of(entry.substr(0, colon), kFunctions, variable)) == op;
      entry.remove_prefix(colon + 1);
    }
    const bool excludes = entry.starts_with('^');
    unsigned named = 0;
    for (const std::string_view word : split(entry.substr(excludes ? 1 : 0), ',')) {
      named |= 1U << index_of(word, names, variable);
    }
    if (applies) result = excludes ? all & ~named : named;
  }
  return result;
}

template <typename T>
T to_number(std::string_view text, std::string_view variable) {
  T number{};
  const char* const end = std::to_address(text.end());
  const auto parsed = std::from_chars(std::to_address(text.begin()), end, number);
  if (parsed.ec != std::errc() || parsed.ptr != end) {
    throw std::invalid_argument(fmt::format("{}: '{}' is not a whole number", variable, text));
  }
  return number;
}

std::string_view variable(const char* name) {
  const char* const value = std::getenv(name);
  return value == nullptr ? "" : value;
}

template <typename T>
void read(const char* name, T& number) {
  if (!variable(name).empty()) number = to_number<T>(variable(name), name);
}

int read_version(const char* name) {
  const std::vector<std::string_view> parts = split(variable(name), '.');
  if (parts.size() != 2 && parts.size() != 3) {
    throw std::invalid_argument(
        fmt::format("{}: write it like 2.28.9, not '{}'", name, variable(name)));
  }
  return to_number<std::uint8_t>(parts[0], name) * 10000 +
         to_number<std::uint8_t>(parts[1], name) * 100 +
         (parts.size() == 3 ? to_number<std::uint8_t>(parts[2], name) : 0);
}

}  // namespace

Profile Profile::from_environment() {
  Profile profile;
  profile.algorithms = variable("NCCL_ALGO");
  profile.protocols = variable("NCCL_PROTO");
  int fewest = 1;
  read("NCCL_MAX_NCHANNELS", profile.channels);
  read("NCCL_MIN_NCHANNELS", fewest);
  profile.channels = std::clamp(std::max(profile.channels, fewest), 1, kMaxChannels);
  read("NCCL_BUFFSIZE", profile.buffer_bytes[0]);
  read("NCCL_LL_BUFFSIZE", profile.buffer_bytes[1]);
  read("NCCL_LL128_BUFFSIZE", profile.buffer_bytes[2]);

  if (const std::string_view order = variable("MANYRANK_ORDER"); !order.empty()) {
    profile.order = static_cast<Order>(index_of(order, kOrders, "MANYRANK_ORDER"));
  }
  read("MANYRANK_SEED", profile.seed);
  read("MANYRANK_ARCH", profile.architecture);
  if (!variable("MANYRANK_NCCL_VERSION").empty()) {
    profile.version = read_version("MANYRANK_NCCL_VERSION");
  }
  for (const std::string_view ring : split(variable("MANYRANK_RING"), ';')) {
    profile.rings.emplace_back();
    for (const std::string_view rank : split(ring, ',')) {
      profile.rings.back().push_back(to_number<int>(rank, "MANYRANK_RING"));
    }
  }
  profile.check();
  return profile;
}

void Profile::check() const {
  const auto require = [](bool holds, const std::string& text) {
    if (!holds) throw std::invalid_argument(text);
  };
  allowed(algorithms, kAlgorithms, "NCCL_ALGO", Op::all_reduce);
  allowed(protocols, kProtocols, "NCCL_PROTO", Op::all_reduce);
  require(channels >= 1 && channels <= kMaxChannels,
          fmt::format("there are from 1 to {} channels, not {}", kMaxChannels, channels));
  require(std::ranges::min(buffer_bytes) >= 16384,
          "NCCL_BUFFSIZE and its kin must be at least 16384 bytes");
  require(version >= 22800 && version < 23100,
          "the orders of NCCL 2.28 to 2.30 are known, and no others");
  require(architecture == 80 || architecture == 90 || architecture == 100 || architecture == 120,
          fmt::format("the architectures 80, 90, 100 and 120 are known, not {}", architecture));
  for (std::vector<int> ring : rings) {
    const std::string text = fmt::format("{}", fmt::join(ring, ","));
    std::ranges::sort(ring);
    require(!ring.empty() && ring.size() == rings.front().size() && ring.front() == 0 &&
                ring.back() + 1 == std::ssize(ring) &&
                std::ranges::adjacent_find(ring) == ring.end(),
            fmt::format("a ring must name each rank from 0 on once, but one is '{}'", text));
  }
}

void Profile::check(const Call& call) const {
  if (call.op > Op::all_gather) return;  // made of sends and receives
  if (reduces(call.op) && call.type >= DataType::float8_e4m3 && architecture < 90) {
    throw std::invalid_argument("NCCL reduces float8 on sm_90 and later only");
  }
  if (order != Order::nccl) return;
  (void)algorithm_for(call.op);
  const bool wide = call.type == DataType::float32 || call.type == DataType::float64;
  if (protocol_for(call.op) == Protocol::ll128 && reduces(call.op) && wide &&
      call.reduce_op >= ReduceOp::avg) {
    throw UnsupportedOrder(fmt::format(
        "manyrank cannot reproduce {} of {} under LL128, which fuses only some of its elements",
        name_of(call.reduce_op), name_of(call.type)));
  }
}

Algorithm Profile::algorithm_for(Op op) const {
  // Which of kAlgorithms NCCL has for each of kFunctions.
  constexpr std::array<unsigned, 5> kExisting{0b1111011, 0b1, 0b0101101, 0b1, 0b0101101};
  const unsigned usable = allowed(algorithms, kAlgorithms, "NCCL_ALGO", op) &
                          kExisting.at(static_cast<std::size_t>(op));
  if (usable == 0) {
    throw UnsupportedOrder(fmt::format(
        "NCCL_ALGO={} leaves {} no algorithm, so NCCL would fail too; for the tree, write "
        "'ring;allreduce:tree'",
        algorithms, name_of(op)));
  }
  const auto first = static_cast<std::size_t>(std::countr_zero(usable));
  if (first <= static_cast<std::size_t>(Algorithm::tree)) return static_cast<Algorithm>(first);
  if (!reduces(op)) return Algorithm::ring;  // copying has no order
  throw UnsupportedOrder(fmt::format("manyrank cannot reproduce the order of {} under NCCL_ALGO={}",
                                     name_of(op), kAlgorithms.at(first)));
}

Protocol Profile::protocol_for(Op op) const {
  const unsigned usable = allowed(protocols, kProtocols, "NCCL_PROTO", op);
  if (usable == 0) {
    throw UnsupportedOrder(
        fmt::format("NCCL_PROTO={} leaves {} no protocol", protocols, name_of(op)));
  }
  return static_cast<Protocol>(std::countr_zero(usable));
}

}  // namespace manyrank::fakecomm
