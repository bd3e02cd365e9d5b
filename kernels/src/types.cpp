#include "manyrank/kernels/types.h"

#include <array>
#include <bit>
#include <cstring>

#include "minifloat.h"

namespace manyrank::kernels {
namespace {

struct TypeInfo {
  std::string_view name;
  std::size_t size;
  unsigned precision = 0;  // significant bits
};

constexpr std::array<TypeInfo, 12> kTypes{{
    {"int8", 1},
    {"uint8", 1},
    {"int32", 4},
    {"uint32", 4},
    {"int64", 8},
    {"uint64", 8},
    {"float16", 2, 11},
    {"float32", 4, 24},
    {"float64", 8, 53},
    {"bfloat16", 2, 8},
    {"float8_e4m3", 1, 4},
    {"float8_e5m2", 1, 3},
}};

constexpr std::array<std::string_view, 6> kOps{"sum", "prod", "max", "min", "avg", "premul_sum"};

}  // namespace

std::size_t size_of(DataType type) { return kTypes.at(static_cast<std::size_t>(type)).size; }
bool is_floating(DataType type) { return type >= DataType::float16; }
std::string_view name_of(DataType type) { return kTypes.at(static_cast<std::size_t>(type)).name; }
std::string_view name_of(ReduceOp op) { return kOps.at(static_cast<std::size_t>(op)); }

ElementBits to_element(DataType type, double value) {
  const auto single = static_cast<float>(value);
  switch (type) {
    case DataType::float64:
      return std::bit_cast<std::uint64_t>(value);
    case DataType::float32:
      return std::bit_cast<std::uint32_t>(single);
    case DataType::float16:
      return Float16::encode(single);
    case DataType::bfloat16:
      return Bfloat16::encode(single);
    case DataType::float8_e4m3:
      return Float8E4m3::encode(single);
    case DataType::float8_e5m2:
      return Float8E5m2::encode(single);
    default:
      return static_cast<ElementBits>(static_cast<std::int64_t>(value)) &
             (~ElementBits{0} >> (64 - 8 * size_of(type)));
  }
}

double from_element(DataType type, ElementBits bits) {
  switch (type) {
    case DataType::float64:
      return std::bit_cast<double>(bits);
    case DataType::float32:
      return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
    case DataType::bfloat16:
      return std::bit_cast<float>(static_cast<std::uint32_t>(bits << 16U));
    case DataType::float16:
      return Float16::decode(bits);
    case DataType::float8_e4m3:
      return Float8E4m3::decode(bits);
    case DataType::float8_e5m2:
      return Float8E5m2::decode(bits);
    case DataType::int8:
      return static_cast<std::int8_t>(bits);
    case DataType::int32:
      return static_cast<std::int32_t>(bits);
    case DataType::int64:
      return static_cast<double>(static_cast<std::int64_t>(bits));
    default:
      return static_cast<double>(bits);
  }
}

double unit_roundoff(DataType type) {
  return is_floating(type)
             ? 1 / static_cast<double>(std::uint64_t{1}
                                       << kTypes.at(static_cast<std::size_t>(type)).precision)
             : 0;
}

namespace {

// Infinities and NaNs have all the bits of `mask`. With no early exit, the loop is vectorised.
template <typename Bits>
bool none_has(Bits mask, const std::byte* data, std::size_t count) {
  Bits found = 0;
  for (std::size_t i = 0; i < count; ++i) {
    Bits bits = 0;
    std::memcpy(&bits, data + i * sizeof(Bits), sizeof(Bits));
    found |= static_cast<Bits>((bits & mask) == mask);
  }
  return found == 0;
}

}  // namespace

bool all_finite(DataType type, const std::byte* data, std::size_t count) {
  switch (type) {
    case DataType::float64:
      return none_has<std::uint64_t>(0x7FF0000000000000, data, count);
    case DataType::float32:
      return none_has<std::uint32_t>(0x7F800000, data, count);
    case DataType::float16:
      return none_has<std::uint16_t>(0x7C00, data, count);
    case DataType::bfloat16:
      return none_has<std::uint16_t>(0x7F80, data, count);
    case DataType::float8_e4m3:
      return none_has<std::uint8_t>(0x7F, data, count);
    case DataType::float8_e5m2:
      return none_has<std::uint8_t>(0x7C, data, count);
    default:
      return true;
  }
}

}  // namespace manyrank::kernels
