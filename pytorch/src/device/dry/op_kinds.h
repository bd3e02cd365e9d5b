#pragma once

#include <cstdint>

#include "device/op_table.h"

namespace manyrank::pytorch::dry {

// How a dry run treats an op that it cannot compute, beyond finding the shapes of its results.
enum class OpKind : std::uint8_t {
  plain,
  fills,       // with one value
  draws,       // in place
  moves,       // its result has only elements of its input
  summarizes,  // its result is zero if its input is
  chooses,     // its last result has positions along a dimension, as topk's
  counts,      // a histogram
  scatters,    // as into a map of tokens and their experts
  selects,     // a mask says how many elements it takes
  repeats,     // its input says how long its result is
  solves,      // its last result is a status, in which 0 is success
  composed,    // its host kernel calls only other ops, and so serves as its Meta kernel
  deduplicates,
  reads_item,
  compares_all,
};

const OpTable<OpKind>& op_kinds();

}  // namespace manyrank::pytorch::dry
