#pragma once

// The bytes of a tensor that an op really touches, so that ops on other rows or columns do not
// race.

#include <ATen/core/TensorBase.h>

#include <algorithm>
#include <map>
#include <optional>

#include "device/tensor_bytes.h"

namespace manyrank::pytorch {

// For some dimensions, the only indices that an op uses.
using Picks = std::map<std::int64_t, std::vector<std::uint64_t>>;

inline sim::Access footprint_of(const at::TensorBase& tensor, bool writes, Picks picks = {}) {
  sim::Access access = extent_of(tensor, writes);
  if (access.size == 0 || (picks.empty() && tensor.is_non_overlapping_and_dense())) return access;
  sim::Pattern pattern{tensor.itemsize()};
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (picks.contains(dim) && picks[dim].empty()) return {};
    if (tensor.size(dim) == 1 || tensor.stride(dim) == 0) continue;
    const auto count = static_cast<std::uint64_t>(tensor.size(dim));
    if (picks[dim].size() == count) picks[dim].clear();
    pattern.axes.push_back({tensor.stride(dim) * tensor.itemsize(), count, std::move(picks[dim])});
  }
  std::ranges::sort(pattern.axes, std::greater(), &sim::Pattern::Axis::stride);
  while (!pattern.axes.empty() && pattern.axes.back().stride == pattern.run &&
         pattern.axes.back().picks.empty()) {
    pattern.run *= pattern.axes.back().count;
    pattern.axes.pop_back();
  }
  if (!pattern.axes.empty()) access.pattern = std::make_shared<sim::Pattern>(std::move(pattern));
  return access;
}

// The distinct values of an index tensor on the host, or the true places of a mask of one
// dimension. Nothing if it is of another kind. The kernel refuses those that are out of range.
inline std::optional<std::vector<std::uint64_t>> picks_in(const at::TensorBase& index,
                                                          std::int64_t size) {
  const sim::Access bytes = footprint_of(index, false);
  const at::ScalarType type = index.scalar_type();
  const bool is_mask = type == at::kBool && index.dim() == 1 && index.is_contiguous();
  if (bytes.pattern || (!is_mask && type != at::kLong && type != at::kInt)) return std::nullopt;
  const auto count = static_cast<std::int64_t>(bytes.size / index.itemsize());
  std::vector<std::uint64_t> picks;
  std::vector<bool> seen(size <= 64 * count ? size : 0);
  for (std::int64_t i = 0; i < count; ++i) {
    const void* const data = index.const_data_ptr();
    if (is_mask && !static_cast<const bool*>(data)[i]) continue;
    std::int64_t pick = i;
    if (type == at::kLong) pick = static_cast<const std::int64_t*>(data)[i];
    if (type == at::kInt) pick = static_cast<const std::int32_t*>(data)[i];
    if (pick < 0) pick += size;
    if (pick < 0 || pick >= size || (!seen.empty() && seen[pick])) continue;
    if (!seen.empty()) seen[pick] = true;
    picks.push_back(pick);
  }
  std::ranges::sort(picks);
  picks.erase(std::ranges::unique(picks).begin(), picks.end());
  return picks;
}

}  // namespace manyrank::pytorch
