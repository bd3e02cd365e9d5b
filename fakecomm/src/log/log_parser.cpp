#include "log/log_parser.h"

#include <fmt/format.h>

#include <stdexcept>

#include "orders/algorithms.h"

namespace manyrank::fakecomm {
namespace {

// By Protocol.
constexpr std::array kBufferVariables{"NCCL_BUFFSIZE", "NCCL_LL_BUFFSIZE", "NCCL_LL128_BUFFSIZE"};

// The word after `name`, or nothing.
std::string_view value_after(Scanner text, std::string_view name) {
  std::string_view value;
  if (text.find(name)) text.read(value);
  return value;
}

}  // namespace

bool LogParser::read(std::istream& file) {
  ++files_;
  bool is_log = false;
  for_each_message(file, [&](const LogMessage& message) {
    if (message.device < 0) return read_version(Scanner(message.text));
    is_log = true;
    read(message);
  });
  return is_log;
}

NcclLog LogParser::finish() {
  for (Process& process : processes_) process.choices.finish();
  std::vector<const MemberLog*> members;
  members.reserve(members_.size());
  for (const MemberLog& member : members_) members.push_back(&member);
  log_.communicators = join_members(members);
  return std::move(log_);
}

// Other output may be glued to the start of a host's name, so only its end is compared.
std::size_t LogParser::process_of(const LogMessage& message) {
  const int pid = message.host.empty() ? -files_ : message.pid;
  const auto [begin, end] = by_pid_.equal_range(pid);
  for (auto entry = begin; entry != end; ++entry) {
    std::string& host = processes_[entry->second].host;
    if (host.size() > message.host.size() && host.ends_with(message.host)) host = message.host;
    if (message.host.ends_with(host)) return entry->second;
  }
  processes_.push_back({std::string(message.host)});
  return by_pid_.emplace(pid, processes_.size() - 1)->second;
}

void LogParser::read(const LogMessage& message) {
  const Scanner text(message.text);
  const std::size_t process = process_of(message);
  ChoiceReader& choices = processes_[process].choices;
  if (choices.read_call(text)) return;
  if (choices.read_choice(text, message.device)) {
    log_.has_choices = true;
    return;
  }
  const Thread thread{process, message.thread, message.device};
  if (read_setting(text) || read_life_cycle(text, thread)) return;
  // Most messages are of no use, and come from threads that make no communicator.
  if (!making_.contains(thread) && !MemberLog().read(text)) return;
  MemberLog& member = member_of(thread);
  if (member.read(text)) note_first_rank(member);
}

void LogParser::read_version(Scanner text) {
  std::array<std::uint8_t, 3> parts{};
  if (!text.read("NCCL version", parts[0], ".", parts[1], ".", parts[2]) ||
      text.rest().substr(0, 16).find("+cuda") == std::string_view::npos) {
    return;
  }
  const int version = parts[0] * 10000 + parts[1] * 100 + parts[2];
  if (log_.version != 0 && log_.version != version) {
    throw std::invalid_argument(fmt::format("it has lines of both NCCL {} and NCCL {}",
                                            name_of_version(log_.version),
                                            name_of_version(version)));
  }
  log_.version = version;
}

bool LogParser::read_setting(Scanner text) {
  if (text.read("TUNER/Plugin: Using") && !text.read("internal")) log_.has_tuner = true;
  int number = 0;
  if (Scanner rest = text; rest.find("Bytes -> Algo") && rest.read(number, "proto")) {
    log_.has_older_choices = true;
  }
  std::string_view name;
  if (!text.read(name, "set by environment to")) return false;
  log_.shows_variables = true;
  const auto* const variable = std::ranges::find(kBufferVariables, name);
  std::uint32_t bytes = 0;
  if (variable == kBufferVariables.end() || !text.read(bytes, ".")) return true;
  std::uint64_t& known = log_.buffer_bytes.at(variable - kBufferVariables.begin());
  if (known != 0 && known != bytes) {
    throw std::invalid_argument(fmt::format("it sets {} to both {} and {}", name, known, bytes));
  }
  known = bytes;
  return true;
}

// "... comm 0x55d0 rank 1 nranks 8 ... - Init START", and the like.
bool LogParser::read_life_cycle(Scanner text, const Thread& thread) {
  std::string_view address;
  int rank = 0;
  int ranks = 0;
  int nodes = 0;
  if (!text.find("comm ") || !text.read(address, "rank", rank)) return false;
  if (!text.read("nranks", ranks, "cudaDev") &&
      !text.read("nRanks", ranks, "nNodes", nodes, "localRanks")) {
    return false;
  }
  Process& process = processes_[std::get<0>(thread)];
  const auto says = [&](std::string_view event) { return Scanner(text).find(event); };
  if (says("- Destroy COMPLETE") || says("- Abort COMPLETE")) process.choices.remove(address);
  const bool starts = says("- Init START");
  const bool completes = says("- Init COMPLETE");
  if (!starts && !completes && nodes == 0) return true;

  const std::string& last_address = member_of(thread).address;
  if (starts || (!last_address.empty() && last_address != address)) making_.erase(thread);
  MemberLog& member = member_of(thread);
  member.address = address;
  member.rank = rank;
  member.known.ranks = ranks;
  if (nodes != 0) {
    member.known.nodes = nodes;
  } else {
    // A child is known by its parent, by how many came before it, and by its colour.
    const auto parent = process.ids.find(value_after(text, " parent "));
    member.id =
        fmt::format("{}{}{}{}", parent != process.ids.end() ? parent->second + "/" : "",
                    value_after(text, " commId "), value_after(text, "Count "),
                    says(" color ") ? fmt::format("/{}", value_after(text, " color ")) : "");
    process.ids[member.address] = member.id;
  }
  note_first_rank(member);
  if (completes) making_.erase(thread);
  return true;
}

MemberLog& LogParser::member_of(const Thread& thread) {
  MemberLog*& member = making_[thread];
  if (member == nullptr) {
    member = &members_.emplace_back();
    member->process = std::get<0>(thread);
    member->device = std::get<2>(thread);
  }
  return *member;
}

void LogParser::note_first_rank(MemberLog& member) {
  if (member.rank == 0 && member.known.ranks != 1) processes_[member.process].choices.add(member);
}

}  // namespace manyrank::fakecomm
