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

// NCCL shows these few under other subsystems too. All numbers that end in a dot are ENV's alone.
bool needs_env_subsystem(std::string_view name, Scanner value) {
  constexpr std::array kEnds{"_LEVEL", "_DISABLE", "_PLUGIN", "_LIB"};
  std::int64_t number = 0;
  return value.read(number, ".") ||
         std::ranges::none_of(kEnds, [&](const char* end) { return name.ends_with(end); });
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

int LogParser::pid_of(const LogMessage& message) const {
  return message.host.empty() ? -files_ : message.pid;
}

std::size_t LogParser::add_process(const LogMessage& message) {
  processes_.push_back({std::string(message.host), files_, &variables_.emplace_back()});
  return by_pid_.emplace(pid_of(message), processes_.size() - 1)->second;
}

// Other output may be glued to the start of a host's name, so the longest common end decides.
std::size_t LogParser::process_of(const LogMessage& message) {
  std::optional<std::size_t> best;
  std::tuple<std::size_t, bool, bool> best_fit;
  const auto [begin, end] = by_pid_.equal_range(pid_of(message));
  for (auto entry = begin; entry != end; ++entry) {
    const Process& process = processes_[entry->second];
    const bool is_end = message.host.ends_with(process.host);
    if (!is_end && !process.host.ends_with(message.host)) continue;
    if (process.host == message.host && process.file == files_) return entry->second;
    const std::tuple fit(std::min(process.host.size(), message.host.size()), is_end,
                         process.file == files_);
    if (best && fit <= best_fit) continue;
    best = entry->second;
    best_fit = fit;
  }
  if (!best) return add_process(message);
  if (std::string& host = processes_[*best].host; host.size() > message.host.size()) {
    host = message.host;
  }
  return *best;
}

// One GPU of a process has one rank in a communicator.
std::size_t LogParser::tell_apart(std::size_t taken, const LogMessage& message) {
  Scanner text(message.text);
  std::string_view address;
  Claim claim{.host = std::string(message.host), .file = files_};
  if (!text.find("comm ") || !text.read(address, "rank", claim.rank, "nranks")) return taken;
  const std::pair key(std::string(value_after(text, " commId ")), message.device);
  if (key.first.empty() || !text.find("- Init START")) return taken;
  const Claim& first = processes_[taken].claims.try_emplace(key, claim).first->second;
  if (first.rank == claim.rank || (first.host == claim.host && first.file == files_)) return taken;
  processes_[taken].host = first.host;
  const std::size_t added = add_process(message);
  processes_[added].claims.emplace(key, claim);
  return added;
}

void LogParser::read(const LogMessage& message) {
  const Scanner text(message.text);
  std::size_t process = process_of(message);
  ChoiceReader& choices = processes_[process].choices;
  if (choices.read_call(text)) return;
  if (choices.read_choice(text, message.device)) {
    log_.has_choices = true;
    return;
  }
  process = tell_apart(process, message);
  const Thread thread{process, message.thread, message.device};
  if (read_setting(text, processes_[process]) || read_life_cycle(text, thread)) return;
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

bool LogParser::read_setting(Scanner text, Process& process) {
  // A process says this once, so a second is of a later job with the same pid.
  if (text.read("Bootstrap", ":", "Using") && std::exchange(process.has_started, true)) {
    process.variables = &variables_.emplace_back();
  }
  if (text.read("TUNER/Plugin: Using") && !text.read("internal")) log_.has_tuner = true;
  int number = 0;
  if (Scanner rest = text; rest.find("Bytes -> Algo") && rest.read(number, "proto")) {
    log_.has_older_choices = true;
  }
  std::string_view name;
  if (!text.read(name, "set by environment to")) return false;
  process.variables->are_shown |= needs_env_subsystem(name, text);
  const auto* const variable = std::ranges::find(kBufferVariables, name);
  std::uint32_t bytes = 0;
  if (variable == kBufferVariables.end() || !text.read(bytes, ".")) return true;
  const auto protocol = variable - kBufferVariables.begin();
  std::uint64_t& known = buffer_bytes_.at(protocol);
  if (known != 0 && known != bytes) {
    throw std::invalid_argument(fmt::format("it sets {} to both {} and {}", name, known, bytes));
  }
  known = process.variables->buffer_bytes.at(protocol) = bytes;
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
    member->variables = processes_[member->process].variables;
    member->device = std::get<2>(thread);
  }
  return *member;
}

void LogParser::note_first_rank(MemberLog& member) {
  if (member.rank == 0 && member.known.ranks != 1) processes_[member.process].choices.add(member);
}

}  // namespace manyrank::fakecomm
