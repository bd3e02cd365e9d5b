#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <map>
#include <sstream>
#include <string>
#include <vector>

namespace manyrank::pytorch {

// Entries for aten's ops by name, each for all overloads. An op may have several.
template <typename Entry>
class OpTable {
 public:
  // Spaces separate the names. One that ends in "?" is not in every supported release of torch.
  void add(const Entry& entry, const char* names) {
    std::istringstream words(names);
    for (std::string name; words >> name;) {
      const bool is_optional = name.ends_with('?');
      if (is_optional) name.pop_back();
      entries_.emplace("aten::" + name, entry);
      if (!is_optional) required_.push_back("aten::" + name);
    }
  }

  [[nodiscard]] std::vector<Entry> of(const std::string& name) const {
    std::vector<Entry> found;
    for (auto [entry, end] = entries_.equal_range(name); entry != end; ++entry) {
      found.push_back(entry->second);
    }
    return found;
  }

  // The names that this torch should have, and has not.
  [[nodiscard]] std::vector<std::string> unknown() const {
    std::vector<std::string> names = required_;
    for (const c10::OperatorName& id : c10::Dispatcher::singleton().getAllOpNames()) {
      if (entries_.contains(id.name)) std::erase(names, id.name);
    }
    return names;
  }

 private:
  std::multimap<std::string, Entry> entries_;
  std::vector<std::string> required_;
};

}  // namespace manyrank::pytorch
