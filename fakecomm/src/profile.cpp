#include "manyrank/fakecomm/profile.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <climits>
#include <cstdlib>
#include <span>

#include "manyrank/sim/settings.h"
#include "orders/algorithms.h"

namespace manyrank::fakecomm {
namespace {

using Names = std::span<const std::string_view>;

// In the order of preference, which is that of the enums.
constexpr std::array<std::string_view, 7> kAlgorithms{
    "Ring", "Tree", "PAT", "NVLS", "NVLSTree", "CollNetDirect", "CollNetChain"};
constexpr std::array<std::string_view, 3> kProtocols{"Simple", "LL", "LL128"};
constexpr std::array<std::string_view, 5> kFunctions{"AllReduce", "Reduce", "ReduceScatter",
                                                     "Broadcast", "AllGather"};

// NCCL's list syntax, "ring,tree;allreduce:^tree": which names it allows for the op, as bits.
unsigned allowed(std::string_view list, Names names, std::string_view variable, Op op) {
  const unsigned all = (1U << names.size()) - 1;
  unsigned result = all;
  for (std::string_view entry : sim::split_list(list, ';')) {
    bool applies = true;
    if (const std::size_t colon = entry.find(':'); colon != std::string_view::npos) {
      applies =
          static_cast<Op>(sim::index_among(entry.substr(0, colon), kFunctions, variable)) == op;
      entry.remove_prefix(colon + 1);
    } else if (entry.data() != list.data()) {
      throw std::invalid_argument(fmt::format(
          "{}={}: NCCL refuses this, since only the first entry may lack a function's name",
          variable, list));
    }
    const bool excludes = entry.starts_with('^');
    unsigned named = 0;
    for (const std::string_view word : sim::split_list(entry.substr(excludes ? 1 : 0), ',')) {
      named |= 1U << sim::index_among(word, names, variable);
    }
    if (applies) result = excludes ? all & ~named : named;
  }
  return result;
}

// As NCCL reads a number: in C's notation, and 0 if there is none.
int read_leniently(const char* name) {
  const std::string text = sim::Variables().text(name).value_or("");
  return static_cast<int>(
      std::clamp<long long>(std::strtoll(text.c_str(), nullptr, 0), 0, INT_MAX));
}

// Leaves `number` as it is if the variable is not set.
template <typename T>
void read_number(const char* name, T& number) {
  const bool is_hexadecimal = sim::Variables().text(name).value_or("").starts_with("0x");
  number = is_hexadecimal ? static_cast<T>(read_leniently(name))
                          : sim::Variables().number<T>(name).value_or(number);
}

// Which of kAlgorithms the list allows, and NCCL has for the op.
unsigned usable_algorithms(const std::string& list, Op op) {
  constexpr std::array<unsigned, kFunctions.size()> kExisting{0b1111011, 0b1, 0b0101101, 0b1,
                                                              0b0101101};
  return allowed(list, kAlgorithms, "NCCL_ALGO", op) & kExisting.at(static_cast<std::size_t>(op));
}

// Without NCCL_MAX_NCHANNELS there is one channel. A minimum wins over a maximum.
int read_channels() {
  int most = 1;
  int fewest = 1;
  read_number("NCCL_MAX_NCHANNELS", most);
  read_number("NCCL_MIN_NCHANNELS", fewest);
  if (const int ctas = read_leniently("NCCL_MAX_CTAS"); ctas > 0) most = std::min(most, ctas);
  return std::clamp(std::max({most, fewest, read_leniently("NCCL_MIN_CTAS")}), 1,
                    Profile::kMaxChannels);
}

// NCCL takes the most for a number that is no multiple of a warp.
int read_threads(const char* name, int fewest, int most) {
  const int threads = read_leniently(name);
  return threads <= 0 || threads % 32 != 0 ? most : std::clamp(threads, fewest, most);
}

}  // namespace

Profile Profile::from_environment() {
  Profile profile;
  profile.algorithms = sim::Variables().text("NCCL_ALGO").value_or("");
  profile.protocols = sim::Variables().text("NCCL_PROTO").value_or("");
  profile.channels = read_channels();
  profile.threads[0] = profile.threads[1] = read_threads("NCCL_NTHREADS", 64, 512);
  profile.threads[2] = read_threads("NCCL_LL128_NTHREADS", 160, 640);
  read_number("NCCL_BUFFSIZE", profile.buffer_bytes[0]);
  read_number("NCCL_LL_BUFFSIZE", profile.buffer_bytes[1]);
  read_number("NCCL_LL128_BUFFSIZE", profile.buffer_bytes[2]);
  const auto is = [](const char* name, std::string_view value) {
    return sim::Variables().text(name) == value;
  };
  profile.connects_at_first_use = !is("NCCL_RUNTIME_CONNECT", "0") && !is("NCCL_CUMEM_ENABLE", "0");
  profile.uses_pxn = !is("NCCL_PXN_DISABLE", "1");

  sim::ReductionSettings own = sim::ReductionSettings::from_environment();
  if (own.order) profile.order = static_cast<Order>(*own.order);
  profile.seed = own.seed;
  profile.rings = std::move(own.rings);
  profile.version = own.nccl_version.value_or(profile.version);
  profile.architecture = own.architecture.value_or(profile.architecture);
  profile.like = std::move(own.like);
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
          "NCCL_BUFFSIZE, NCCL_LL_BUFFSIZE and NCCL_LL128_BUFFSIZE must be at least 16384 bytes");
  require(std::ranges::min(threads) > 0, "a channel needs at least one thread");
  require(is_known_version(version),
          fmt::format("the orders of NCCL {} are known, and no others", kKnownVersions));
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
  if (reduces(call.op) && is_float8(call.type) && architecture < 90) {
    throw std::invalid_argument("NCCL reduces float8 on sm_90 and later only");
  }
  if (order != Order::nccl || !like.empty()) return;
  (void)algorithm_for(call.op);
  if (fusion_of(call.type, protocol_for(call.op), architecture) == Fusion::unknown &&
      is_scaled(call)) {
    throw UnsupportedOrder(fmt::format(
        "manyrank cannot reproduce {} of {} under LL128 on sm_{}, where each release of NCCL fuses "
        "other elements",
        name_of(call.reduce_op), name_of(call.type), architecture));
  }
}

Algorithm Profile::algorithm_for(Op op) const {
  const unsigned usable = usable_algorithms(algorithms, op);
  if (usable == 0) {
    throw UnsupportedOrder(fmt::format(
        "NCCL_ALGO={} leaves {} no algorithm, so NCCL would fail too; for the tree, write "
        "'ring;allreduce:tree'",
        algorithms, name_of(op)));
  }
  return static_cast<Algorithm>(std::countr_zero(usable));
}

Algorithm Profile::algorithm_for(const Call& call, int ranks, int nodes) const {
  const Algorithm first = algorithm_for(call.op);
  if (first <= Algorithm::tree || !reduces(call.op)) return first;  // copying has no order
  const auto fits = [&](Algorithm algorithm) {
    if (!can_reduce(algorithm, call.type, call.reduce_op, version)) return false;
    if (algorithm == Algorithm::pat) return nodes == ranks;
    return algorithm == Algorithm::nvls || nodes > 1;
  };
  unsigned usable = usable_algorithms(algorithms, call.op);
  for (; usable != 0 && protocol_for(call.op) == Protocol::simple; usable &= usable - 1) {
    const auto algorithm = static_cast<Algorithm>(std::countr_zero(usable));
    if (fits(algorithm)) return algorithm;
  }
  throw UnsupportedOrder(fmt::format(
      "NCCL_ALGO={} leaves this {} no algorithm: {} needs the Simple protocol, {}", algorithms,
      name_of(call.op), kAlgorithms.at(static_cast<std::size_t>(first)),
      first == Algorithm::pat    ? "one rank on each node, and a newer NCCL for an average"
      : first == Algorithm::nvls ? "and an op and a type that the switch has"
                                 : "several nodes, and an op and a type that the switch has"));
}

bool Profile::has_only_the_ring(Op op) const {
  return allowed(algorithms, kAlgorithms, "NCCL_ALGO", op) == 1U;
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
