#include <fmt/format.h>
#include <glob.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <mutex>

#include "log/log_parser.h"
#include "manyrank/sim/variables.h"

namespace manyrank::fakecomm {
namespace {

namespace fs = std::filesystem;

// A pipe has neither a size nor a time, and so never seems to have changed.
struct LogFile {
  std::string name;  // that the user has given, perhaps to many files
  fs::path path;
  std::uintmax_t size = 0;
  fs::file_time_type time;

  bool operator==(const LogFile&) const = default;
};

[[noreturn]] void refuse_log(std::string_view name, std::string_view why) {
  throw std::invalid_argument(fmt::format("cannot follow the log '{}': {}", name, why));
}

bool is_there(const std::string& name) {
  std::error_code ignored;
  return fs::exists(name, ignored);
}

std::vector<fs::path> matches_of(const std::string& name) {
  if (is_there(name)) return {name};
  glob_t found{};
  glob(name.c_str(), GLOB_TILDE, nullptr, &found);
  std::vector<fs::path> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  if (paths.empty()) refuse_log(name, "there is no such file");
  return paths;
}

void add_files(const std::string& name, std::vector<LogFile>& files) try {
  std::set<fs::path> paths;
  for (const fs::path& match : matches_of(name)) {
    if (!is_directory(match)) {
      paths.insert(match);
      continue;
    }
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(match)) {
      if (entry.is_regular_file()) paths.insert(entry.path());
    }
  }
  if (paths.empty()) refuse_log(name, "the folder has no file");
  for (const fs::path& path : paths) {
    LogFile& file = files.emplace_back(LogFile{name, absolute(path)});
    if (!is_regular_file(path)) continue;
    file.size = file_size(path);
    file.time = last_write_time(path);
  }
} catch (const fs::filesystem_error& error) {
  refuse_log(error.path1().empty() ? name : error.path1().string(), error.code().message());
}

std::vector<LogFile> list_files(const std::string& names) {
  std::vector<LogFile> files;
  if (!is_there(names)) {
    for (const std::string_view name : sim::split_list(names, ',')) {
      add_files(std::string(name), files);
    }
  }
  if (files.empty()) add_files(names, files);
  return files;
}

void refuse_if_compressed(const fs::path& path) {
  for (const auto& [extension, reader] :
       {std::pair(".gz", "zcat"), {".bz2", "bzcat"}, {".xz", "xzcat"}, {".zst", "zstdcat"}}) {
    if (path.extension() != extension) continue;
    refuse_log(path.string(), fmt::format("it is compressed. Unpack it, or write --like <({} {}).",
                                          reader, path.string()));
  }
}

// A folder or a pattern may have other files too, but each name must have a log.
NcclLog parse_files(const std::vector<LogFile>& files) {
  LogParser parser;
  std::map<std::string, bool> has_log;
  for (const LogFile& file : files) {
    refuse_if_compressed(file.path);
    std::ifstream stream(file.path, std::ios::binary);
    if (!stream) refuse_log(file.path.string(), std::strerror(errno));
    try {
      has_log[file.name] |= parser.read(stream);
    } catch (const std::invalid_argument& error) {
      refuse_log(file.name, fmt::format("{}. Give the files of one job only.", error.what()));
    }
    if (stream.bad()) refuse_log(file.path.string(), "reading it failed");
  }
  for (const auto& [name, is_log] : has_log) {
    if (is_log) continue;
    refuse_log(name,
               "it is no NCCL log, since it has no line of text with 'NCCL INFO'. A job writes "
               "those with NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,ENV,GRAPH,TUNING,COLL.");
  }
  return parser.finish();
}

// A log may have hundreds of megabytes, and serves many jobs of one process.
struct KnownLogs {
  struct Entry {
    std::vector<LogFile> files;
    std::shared_ptr<const NcclLog> log;
  };

  static KnownLogs& get() {
    static auto* const known = new KnownLogs();  // exit handlers make calls too
    return *known;
  }

  std::mutex mutex;
  std::map<std::string, Entry> by_names;
};

std::shared_ptr<const NcclLog> find_log(const std::string& names, bool looks_for_changes) {
  KnownLogs& known = KnownLogs::get();
  const std::lock_guard lock(known.mutex);
  KnownLogs::Entry& entry = known.by_names[names];
  if (entry.log && !looks_for_changes) return entry.log;
  std::vector<LogFile> files = list_files(names);
  if (files != entry.files) {
    entry.log = std::make_shared<const NcclLog>(parse_files(files));
    entry.files = std::move(files);
  }
  return entry.log;
}

}  // namespace

std::shared_ptr<const NcclLog> read_nccl_log(const std::string& files) {
  return find_log(files, /*looks_for_changes=*/true);
}

std::shared_ptr<const NcclLog> recall_nccl_log(const std::string& files) {
  return find_log(files, /*looks_for_changes=*/false);
}

}  // namespace manyrank::fakecomm
