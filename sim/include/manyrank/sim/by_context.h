#pragma once

#include <map>
#include <memory>
#include <vector>

#include "manyrank/sim/ids.h"

namespace manyrank::sim {

// A small map for each context. One for all would cost a cache miss at each of its levels, once
// there are thousands of ranks. References stay valid as in a std::map.
template <typename Key, typename Value>
class ByContext {
 public:
  using Map = std::map<Key, Value>;

  Map& operator[](ContextId context) {
    while (maps_.size() <= static_cast<std::size_t>(context))
      maps_.push_back(std::make_unique<Map>());
    return *maps_[static_cast<std::size_t>(context)];
  }
  // Null if there is none.
  [[nodiscard]] Value* find(ContextId context, const Key& key) const {
    if (static_cast<std::size_t>(context) >= maps_.size()) return nullptr;
    Map& map = *maps_[static_cast<std::size_t>(context)];
    const auto found = map.find(key);
    return found != map.end() ? &found->second : nullptr;
  }
  // In the order of the contexts.
  [[nodiscard]] const std::vector<std::unique_ptr<Map>>& maps() const { return maps_; }

 private:
  std::vector<std::unique_ptr<Map>> maps_;
};

}  // namespace manyrank::sim
