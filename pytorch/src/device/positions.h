#pragma once

#include <c10/util/SmallVector.h>
#include <c10/util/flat_hash_map.h>

#include <optional>
#include <utility>

namespace manyrank::pytorch {

// Maps the addresses of objects to positions in a list. It allocates nothing for the few tensors of
// most ops, and hashes the thousands of a long list.
class Positions {
 public:
  void add(const void* object, std::size_t position) {
    if (first_.size() < kFew) {
      first_.emplace_back(object, position);
    } else {
      if (!rest_) rest_.emplace();
      rest_->emplace(object, position);
    }
  }

  [[nodiscard]] std::optional<std::size_t> find(const void* object) const {
    for (const auto& [known, position] : first_) {
      if (known == object) return position;
    }
    if (!rest_) return std::nullopt;
    const auto found = rest_->find(object);
    return found != rest_->end() ? std::optional(found->second) : std::nullopt;
  }

 private:
  static constexpr std::size_t kFew = 32;

  c10::SmallVector<std::pair<const void*, std::size_t>, kFew> first_;
  std::optional<ska::flat_hash_map<const void*, std::size_t>> rest_;
};

}  // namespace manyrank::pytorch
