#include "manyrank/sim/code_site.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <mutex>

#include "manyrank/sim/os.h"

namespace manyrank::sim {
namespace {

// Remembers a slow function. Never destroyed, since findings are made during exit too.
template <typename Key, auto kCompute>
Site remembered(const Key& key) {
  struct Memo {
    std::mutex mutex;
    std::map<Key, Site> sites;
  };
  static auto* const memo = new Memo;
  const std::lock_guard lock(memo->mutex);
  const auto [entry, is_new] = memo->sites.try_emplace(key);
  if (is_new) entry->second = kCompute(key);
  return entry->second;
}

Site locate(const void* return_address) {
  auto [binary, offset] = os::locate_code(static_cast<const char*>(return_address) - 1);
  return {std::move(binary), 0, offset};
}

Site look_up(const Site& site) {
  const std::string address = fmt::format("{:#x}", site.code_offset);
  for (const char* tool : {"addr2line", "llvm-addr2line", "x86_64-conda-linux-gnu-addr2line"}) {
    // "FILE:LINE", perhaps with a remark; "??:0" or "??:?" if it does not know.
    const std::string answer = os::output_of({tool, "-e", site.file, address});
    if (answer.empty()) continue;
    const std::size_t colon = answer.rfind(':');
    int line = 0;
    std::from_chars(answer.data() + colon + 1, answer.data() + answer.size(), line);
    if (line > 0) return {answer.substr(0, colon), line};
    break;
  }
  return {site.file + "+" + address};
}

}  // namespace

Site site_of_call(const void* return_address) {
  return return_address == nullptr ? Site() : remembered<const void*, &locate>(return_address);
}

Site site_outside(std::initializer_list<std::string_view> libraries) {
  for (const void* return_address : os::call_stack()) {
    Site site = site_of_call(return_address);
    const std::string_view name = std::string_view(site.file).substr(site.file.rfind('/') + 1);
    const auto is_it = [&](std::string_view library) { return name.starts_with(library); };
    if (std::ranges::none_of(libraries, is_it)) return site;
  }
  return {};
}

Site source_line_of(const Site& site) {
  return site.code_offset == 0 ? site : remembered<Site, &look_up>(site);
}

}  // namespace manyrank::sim
