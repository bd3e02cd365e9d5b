#pragma once

#include <memory>
#include <vector>

#include "manyrank/sim/ids.h"

namespace manyrank::sim {

// One value for each context, made at first need. References to them stay valid.
template <typename T>
class PerContext {
 public:
  T& operator[](ContextId context) {
    const auto index = static_cast<std::size_t>(context);
    if (index >= values_.size()) grow_to(index);
    return *values_[index];
  }
  const T& operator[](ContextId context) const {
    const auto index = static_cast<std::size_t>(context);
    return index < values_.size() ? *values_[index] : untouched_;
  }

 private:
  [[gnu::noinline]] void grow_to(std::size_t index) {
    while (values_.size() <= index) values_.push_back(std::make_unique<T>());
  }

  std::vector<std::unique_ptr<T>> values_;
  T untouched_{};
};

}  // namespace manyrank::sim
