#pragma once

// The MANYRANK_* variables that configure a job, and the rules for reading any variable.
// settings.h and job_address.h give their values. No code outside sim/src/config/ parses them.

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace manyrank::sim {

namespace variable {

// Settings.

// From 1 to kMaxDevicesPerNode. The first process that uses a device hosts a job with that many.
inline constexpr const char* kDevices = "MANYRANK_DEVICES";
// Topology::device_memory, written like 2GiB, 2GB or 512m. The default is 80GiB.
inline constexpr const char* kMemory = "MANYRANK_MEMORY";
// Topology::poison. It is on unless this is 0.
inline constexpr const char* kPoison = "MANYRANK_POISON";
// Settings::timeout_seconds, a number from 0 on. Both 0 and inf mean never. The default is 600.
inline constexpr const char* kTimeout = "MANYRANK_TIMEOUT";
// Settings::report, a file that can be written.
inline constexpr const char* kReport = "MANYRANK_REPORT";

// Controls.

// Controls::silence, warn and fatal: rules with commas between them. An option adds to the list.
inline constexpr const char* kSilence = "MANYRANK_SILENCE";
inline constexpr const char* kWarn = "MANYRANK_WARN";
inline constexpr const char* kFatal = "MANYRANK_FATAL";
// Controls::faults: faults with commas between them. An option adds to the list.
inline constexpr const char* kFaults = "MANYRANK_FAULTS";
// Controls::serial. It is on if this is set and is not 0.
inline constexpr const char* kSerial = "MANYRANK_SERIAL";
// Controls::seed and ReductionSettings::seed, a whole number below 2^64. The default is 0.
inline constexpr const char* kSeed = "MANYRANK_SEED";
// Controls::trace and html, files that can be written.
inline constexpr const char* kTrace = "MANYRANK_TRACE";
inline constexpr const char* kHtml = "MANYRANK_HTML";
// Controls::on_gpu and JobAddress::on_gpu: "cpu", the default, or "gpu".
inline constexpr const char* kOn = "MANYRANK_ON";
// Controls::dry_run. It is on if this is set and is not 0.
inline constexpr const char* kDryRun = "MANYRANK_DRY_RUN";
// Controls::memory_margin: 0, or a size as for kMemory.
inline constexpr const char* kMemoryMargin = "MANYRANK_MEMORY_MARGIN";

// ReductionSettings. fakecomm::Profile holds their defaults, and knows which values it can follow.

// "nccl", "exact" or "shuffled".
inline constexpr const char* kOrder = "MANYRANK_ORDER";
// Ranks in sending order, like 0,2,1,3, with ';' between channels.
inline constexpr const char* kRing = "MANYRANK_RING";
// Like 2.28.9 or 2.29.
inline constexpr const char* kNcclVersion = "MANYRANK_NCCL_VERSION";
// A compute capability, as in sm_90.
inline constexpr const char* kArch = "MANYRANK_ARCH";
// The log of a real job: files, folders or patterns, with commas between them.
inline constexpr const char* kLike = "MANYRANK_LIKE";

// If this is "virtual", an emulated GPU takes the place of the real one.
inline constexpr const char* kCard = "MANYRANK_CARD";

// JobAddress. A job's host sets these two for its processes, together with kOn.

// "SERVER:DEVICES": the job's socket, and the number of devices on this process's node.
inline constexpr const char* kJob = "MANYRANK_JOB";
// The index of this process's node. The default is 0.
inline constexpr const char* kNode = "MANYRANK_NODE";

inline constexpr std::array kAll{kDevices, kMemory, kPoison, kTimeout, kReport, kSilence,
                                 kWarn,    kFatal,  kFaults, kSerial,  kSeed,   kTrace,
                                 kHtml,    kOn,     kOrder,  kRing,    kArch,   kNcclVersion,
                                 kLike,    kCard,   kJob,    kNode,    kDryRun, kMemoryMargin};

}  // namespace variable

// The number that all of `text` spells, if T can hold it. Spaces and a '+' may come first, and
// spaces last.
template <typename T>
std::optional<T> parse_number(std::string_view text) {
  text = text.substr(0, text.find_last_not_of(" \t\n") + 1);
  text.remove_prefix(std::min(text.find_first_not_of(" \t\n"), text.size()));
  if (text.starts_with('+')) text.remove_prefix(1);
  T number{};
  const char* const end = std::to_address(text.end());
  const auto parsed = std::from_chars(std::to_address(text.begin()), end, number);
  return parsed.ec == std::errc() && parsed.ptr == end ? std::optional(number) : std::nullopt;
}

// Reads the process's environment. An option of a command or of manyrank.run is text that takes
// the place of its variable, so both have the same syntax and bounds. A bad value throws
// std::invalid_argument, which names the value and the variable or option that it came from.
class Variables {
 public:
  // By the variable's name. An entry without a value hides the variable.
  using Options = std::map<std::string, std::optional<std::string>>;

  Variables() = default;
  explicit Variables(Options options) : options_(std::move(options)) {}

  // An empty variable counts as unset.
  [[nodiscard]] std::optional<std::string> text(const char* name) const;
  // Any text but "0" is true.
  [[nodiscard]] std::optional<bool> flag(const char* name) const;
  // The variable's list and then the option's, with a comma between them.
  [[nodiscard]] std::string list(const char* name) const;
  [[nodiscard]] std::optional<double> seconds(const char* name) const;
  // In bytes; see parse_size().
  [[nodiscard]] std::optional<std::uint64_t> size(const char* name) const;

  template <typename T>
  [[nodiscard]] std::optional<T> number(const char* name) const {
    const std::optional<std::string> value = text(name);
    if (!value) return std::nullopt;
    const std::optional<T> number = parse_number<T>(*value);
    if (!number) refuse(name, "a whole number", *value);
    return number;
  }

  // `expected` completes "MANYRANK_SEED must be ...".
  [[noreturn]] void refuse(const char* name, std::string_view expected,
                           std::string_view value) const;

 private:
  [[nodiscard]] std::string source_of(const char* name) const;

  Options options_;
};

// The parts between separators, without the empty ones.
std::vector<std::string_view> split_list(std::string_view text, char separator);

// The index of `word` among `names`, in any case. Throws std::invalid_argument, naming `variable`.
std::size_t index_among(std::string_view word, std::span<const std::string_view> names,
                        std::string_view variable);

}  // namespace manyrank::sim
