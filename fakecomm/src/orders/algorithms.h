#pragma once

// What NCCL's algorithms can do, and which of NCCL's releases are known.

#include <string>

#include "manyrank/fakecomm/profile.h"

namespace manyrank::fakecomm {

inline constexpr std::string_view kKnownVersions = "2.24 to 2.32";
inline bool is_known_version(int version) { return version >= 22400 && version < 23300; }
// From here on PAT has new kernels, which can scale. Their source has not been read.
inline constexpr int kNewPatVersion = 23100;
// Such as "2.28.9".
std::string name_of_version(int version);

inline bool is_scaled(const Call& call) {
  return reduces(call.op) && call.reduce_op >= ReduceOp::avg;
}
inline bool is_float8(DataType type) { return type >= DataType::float8_e4m3; }
inline bool has_known_order(Algorithm algorithm) { return algorithm <= Algorithm::pat; }

// Whether NCCL has kernels of that algorithm for such a reduction.
bool can_reduce(Algorithm algorithm, DataType type, ReduceOp op, int version);
// For an algorithm whose order is not known.
std::string why_rounded_once(Algorithm algorithm);

// Which products of an average or a premul_sum NCCL's machine code fuses into their additions.
enum class Fusion : std::uint8_t { all, none, part, unknown };
Fusion fusion_of(DataType type, Protocol protocol, int architecture);

}  // namespace manyrank::fakecomm
