#include "log/choices.h"

#include <algorithm>
#include <array>

namespace manyrank::fakecomm {
namespace {

// In the order of the enums.
constexpr std::array<std::string_view, 5> kOpWords{"AllReduce", "Reduce", "ReduceScatter",
                                                   "Broadcast", "AllGather"};
constexpr std::array<std::string_view, 7> kAlgorithmWords{
    "RING", "TREE", "PAT", "NVLS", "NVLS_TREE", "COLLNET_DIRECT", "COLLNET_CHAIN"};
constexpr std::array<std::string_view, 3> kProtocolWords{"SIMPLE", "LL", "LL128"};

template <typename Enum>
std::optional<Enum> read_name(Scanner& text, std::span<const std::string_view> names) {
  std::string_view word;
  text.read(word);
  const auto found = std::ranges::find(names, word);
  if (found == names.end()) return std::nullopt;
  return static_cast<Enum>(found - names.begin());
}

}  // namespace

std::uint64_t fingerprint(CallSize size) {
  std::uint64_t bits = (size.second * 8 + static_cast<std::uint64_t>(size.first) + 1);
  for (int round = 0; round < 2; ++round) bits = (bits ^ bits >> 31U) * 0x9E3779B97F4A7C15U;
  return bits;
}

void ChoiceReader::Live::end_group() {
  std::uint64_t group = 0;
  for (const auto& [size, choice] : chosen) group += fingerprint(size);
  for (auto& [size, choice] : chosen) {
    if (!has_lost_choice) choice.group = group;
    member->known.choices[size].insert(choice);
  }
  *this = {member};
}

void ChoiceReader::add(MemberLog& first_rank) {
  if (std::ranges::count(live_, &first_rank, &Live::member) != 0) return;
  if (!first_rank.address.empty()) remove(first_rank.address);
  live_.push_back({&first_rank});
}

void ChoiceReader::remove(std::string_view address) {
  const auto has_address = [&](const Live& live) { return live.member->address == address; };
  const auto found = std::ranges::find_if(live_, has_address);
  if (found == live_.end()) return;
  found->end_group();
  live_.erase(found);
}

void ChoiceReader::finish() { std::ranges::for_each(live_, &Live::end_group); }

bool ChoiceReader::read_call(Scanner text) {
  const auto op = read_name<Op>(text, kOpWords);
  if (!op || !text.read(":", "opCount")) return false;
  logs_calls_ = true;
  std::uint64_t count = 0;
  unsigned type = 0;
  unsigned reduce_op = 0;
  int root = 0;
  std::string_view address;
  if (live_.empty() || !text.find(" count ") ||
      !text.read(count, "datatype", type, "op", reduce_op, "root", root, "comm", address, "[") ||
      type > static_cast<unsigned>(DataType::float8_e5m2)) {
    return true;
  }
  const std::pair arithmetic(
      static_cast<DataType>(type),
      static_cast<ReduceOp>(std::min(reduce_op, static_cast<unsigned>(ReduceOp::premul_sum))));
  for (Live& live : live_) {
    if (live.member->address != address) continue;
    if (!live.chosen.empty() || live.has_lost_choice) live.end_group();
    Awaited& awaited = live.awaited[{*op, count * size_of(arithmetic.first)}];
    if (awaited.choices++ == 0) awaited.arithmetic = arithmetic;
    if (awaited.arithmetic != arithmetic) awaited.arithmetic.reset();
  }
  return true;
}

bool ChoiceReader::read_choice(Scanner text, int device) {
  const auto op = read_name<Op>(text, kOpWords);
  if (!op) return false;
  std::uint64_t bytes = 0;
  LoggedChoice choice{.method = {Algorithm::symmetric, Protocol::simple}};
  if (!text.read("[Symmetric]:", bytes, "Bytes")) {
    if (!text.read(":", bytes, "Bytes -> Algo")) return false;
    const auto algorithm = read_name<Algorithm>(text, kAlgorithmWords);
    const auto protocol =
        text.read("proto") ? read_name<Protocol>(text, kProtocolWords) : std::nullopt;
    if (!algorithm || !protocol ||
        !text.read("channel{Lo..Hi}={", choice.first_channel, "..", choice.last_channel, "}")) {
      return false;
    }
    choice.method = {*algorithm, *protocol};
  }
  assign({*op, bytes}, choice, device);
  return true;
}

void ChoiceReader::assign(CallSize size, LoggedChoice choice, int device) {
  std::vector<Live*> owners;
  std::vector<Live*> awaiting;
  for (Live& live : live_) {
    if (live.member->device != device) continue;
    owners.push_back(&live);
    const auto found = live.awaited.find(size);
    if (found != live.awaited.end() && found->second.choices > 0) awaiting.push_back(&live);
  }
  if (awaiting.empty()) {
    // If calls are logged, this one's line is torn. The true owner's choice might be so too.
    if (logs_calls_ && owners.size() > 1) return;
  } else {
    Awaited& awaited = awaiting.front()->awaited[size];
    --awaited.choices;
    if (awaiting.size() == 1 && !awaited.is_contested) {
      choice.arithmetic = awaited.arithmetic;
      awaiting.front()->chosen.emplace_back(size, choice);
      return;
    }
    // A group has called several communicators, and NCCL launches them in an order of its own.
    for (Live* live : awaiting) live->awaited[size].is_contested = live->has_lost_choice = true;
    std::erase_if(owners, [&](const Live* live) {
      return !live->awaited.contains(size) || !live->awaited.at(size).is_contested;
    });
  }
  choice.may_be_of_another = owners.size() > 1;
  for (Live* live : owners) live->member->known.choices[size].insert(choice);
}

}  // namespace manyrank::fakecomm
