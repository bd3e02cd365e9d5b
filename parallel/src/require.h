#pragma once

#include <c10/util/StringUtil.h>

#include <stdexcept>

namespace manyrank::parallel {

// Throws std::invalid_argument with the words, joined.
void require(bool holds, const auto&... words) {
  if (!holds) throw std::invalid_argument(c10::str(words...));
}

}  // namespace manyrank::parallel
