#include "manyrank/sim/settings.h"

#include <fmt/format.h>
#include <unistd.h>

#include <filesystem>
#include <stdexcept>

#include "manyrank/sim/output_files.h"

namespace manyrank::sim {
namespace {

// In the order of fakecomm::Order.
constexpr std::array<std::string_view, 3> kOrderNames{"nccl", "exact", "shuffled"};

// The program may change its folder before the file is written.
std::string absolute_or_empty(const std::string& file) {
  return file.empty() ? file : std::filesystem::absolute(file).string();
}

std::int64_t read_margin(const Variables& variables) {
  if (variables.text(variable::kMemoryMargin) == "0") return 0;
  const std::optional<std::uint64_t> bytes = variables.size(variable::kMemoryMargin);
  return bytes ? static_cast<std::int64_t>(*bytes) : -1;
}

Controls read_controls(const Variables& variables) {
  const std::string on = variables.text(variable::kOn).value_or("cpu");
  if (on != "cpu" && on != "gpu") variables.refuse(variable::kOn, "'cpu' or 'gpu'", on);
  return {.silence = variables.list(variable::kSilence),
          .warn = variables.list(variable::kWarn),
          .fatal = variables.list(variable::kFatal),
          .faults = variables.list(variable::kFaults),
          .serial = variables.flag(variable::kSerial).value_or(false),
          .seed = variables.number<std::uint64_t>(variable::kSeed).value_or(0),
          .trace = absolute_or_empty(variables.text(variable::kTrace).value_or("")),
          .html = absolute_or_empty(variables.text(variable::kHtml).value_or("")),
          .on_gpu = on == "gpu",
          .dry_run = variables.flag(variable::kDryRun).value_or(false),
          .memory_margin = read_margin(variables)};
}

std::optional<int> read_nccl_version(const Variables& variables) {
  const std::optional<std::string> text = variables.text(variable::kNcclVersion);
  if (!text) return std::nullopt;
  std::vector<std::string_view> parts = split_list(*text, '.');
  if (parts.size() == 2) parts.emplace_back("0");
  int code = 0;
  for (const std::string_view part : parts) {
    const std::optional<std::uint8_t> number = parse_number<std::uint8_t>(part);
    if (!number || parts.size() != 3) {
      variables.refuse(variable::kNcclVersion, "a version like 2.28.9", *text);
    }
    code = code * 100 + *number;
  }
  return code;
}

std::vector<std::vector<int>> read_rings(const Variables& variables) {
  const std::string text = variables.text(variable::kRing).value_or("");
  std::vector<std::vector<int>> rings;
  for (const std::string_view ring : split_list(text, ';')) {
    rings.emplace_back();
    for (const std::string_view part : split_list(ring, ',')) {
      const std::optional<int> rank = parse_number<int>(part);
      if (!rank) variables.refuse(variable::kRing, "a list of ranks like 0,2,1,3", text);
      rings.back().push_back(*rank);
    }
  }
  return rings;
}

}  // namespace

Controls Controls::from_environment() { return read_controls({}); }

Settings Settings::read(const Variables& variables, const Topology& cluster, int ranks) {
  Settings settings{.topology = cluster, .controls = read_controls(variables)};
  settings.controls.check(ranks);
  Topology& topology = settings.topology;
  topology.device_memory = variables.size(variable::kMemory).value_or(topology.device_memory);
  topology.poison =
      variables.flag(variable::kPoison).value_or(topology.poison) && !settings.controls.dry_run;
  settings.timeout_seconds =
      variables.seconds(variable::kTimeout).value_or(settings.timeout_seconds);
  for (const auto& [what, name] :
       {std::pair("trace", variable::kTrace), {"page", variable::kHtml}}) {
    const std::string file = variables.text(name).value_or("");
    if (!file.empty()) require_writable(what, file);
  }
  if (const std::optional<std::string> file = variables.text(variable::kReport)) {
    require_writable("report", *file);
    settings.report = absolute_or_empty(*file);
  }
  return settings;
}

Settings Settings::for_own_job(const std::vector<std::string>& command) {
  const Variables variables;
  claim_outputs(variables, command);
  const int devices = variables.number<int>(variable::kDevices).value_or(0);
  try {
    Settings settings = read(variables, Topology::for_ranks(devices, 1), devices);
    settings.refuse_serial();
    return settings;
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(
        fmt::format("with {}={}: {}", variable::kDevices, devices, error.what()));
  }
}

void Settings::refuse_serial() const {
  if (!controls.serial) return;
  throw std::invalid_argument("a serial run needs ranks that manyrank starts: use `manyrank run`");
}

void claim_outputs(const Variables& variables, const std::vector<std::string>& command) {
  claim({.report = variables.text(variable::kReport).value_or(""),
         .trace = variables.text(variable::kTrace).value_or(""),
         .html = variables.text(variable::kHtml).value_or("")},
        command);
}

void require_writable(std::string_view what, const std::string& file) {
  const std::filesystem::path path = std::filesystem::absolute(file.empty() ? "." : file);
  const auto refusal = [&](std::string_view why) {
    return std::invalid_argument(fmt::format("cannot write the {} to '{}': {}", what, file, why));
  };
  std::error_code ignored;
  if (is_directory(path, ignored)) throw refusal("it is a folder");
  if (!is_directory(path.parent_path(), ignored)) {
    throw refusal("there is no folder " + path.parent_path().string());
  }
  if (access((exists(path, ignored) ? path : path.parent_path()).c_str(), W_OK) != 0) {
    throw refusal("permission denied");
  }
}

ReductionSettings ReductionSettings::from_environment() {
  const Variables variables;
  ReductionSettings settings{.seed = variables.number<std::uint64_t>(variable::kSeed).value_or(0),
                             .rings = read_rings(variables),
                             .nccl_version = read_nccl_version(variables),
                             .architecture = variables.number<int>(variable::kArch),
                             .like = variables.text(variable::kLike).value_or("")};
  if (const std::optional<std::string> order = variables.text(variable::kOrder)) {
    settings.order = index_among(*order, kOrderNames, variable::kOrder);
  }
  return settings;
}

bool is_gpu_emulated() { return Variables().text(variable::kCard) == "virtual"; }

bool is_own_job_requested() { return Variables().text(variable::kDevices).has_value(); }

bool is_gpu_job_requested() {
  const Variables variables;
  return variables.text(variable::kOn) == "gpu" &&
         (variables.text(variable::kJob) || is_own_job_requested());
}

}  // namespace manyrank::sim
