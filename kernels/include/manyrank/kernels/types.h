#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#ifdef __CUDACC__
#define MANYRANK_HOST_DEVICE __host__ __device__
#else
#define MANYRANK_HOST_DEVICE
#endif

namespace manyrank::kernels {

// Numbered as ncclDataType_t.
enum class DataType : std::uint8_t {
  int8,
  uint8,
  int32,
  uint32,
  int64,
  uint64,
  float16,
  float32,
  float64,
  bfloat16,
  float8_e4m3,
  float8_e5m2,
};

// Numbered as ncclRedOp_t, up to `avg`.
enum class ReduceOp : std::uint8_t { sum, prod, max, min, avg, premul_sum };

// One element of some DataType: its bytes, zero-extended.
using ElementBits = std::uint64_t;

std::size_t size_of(DataType type);
bool is_floating(DataType type);
std::string_view name_of(DataType type);
std::string_view name_of(ReduceOp op);

// `value` as NCCL's host code converts a scale factor: types narrower than float32 go through
// float32, and integers truncate.
ElementBits to_element(DataType type, double value);
// Exact, except for integers beyond 2^53.
double from_element(DataType type, ElementBits bits);
// Of `count` elements. Integers always are.
bool all_finite(DataType type, const std::byte* data, std::size_t count);
// The most that one rounding changes a normal value, relative to it. Zero for integers.
double unit_roundoff(DataType type);

}  // namespace manyrank::kernels
