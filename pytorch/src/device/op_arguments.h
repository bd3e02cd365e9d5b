#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>

namespace manyrank::pytorch {

// A view of an op's arguments, by the names in its schema. Releases of torch differ in positions.
class OpArguments {
 public:
  // The arguments are the last values.
  OpArguments(const c10::FunctionSchema& schema, std::span<const c10::IValue> values)
      : schema_(&schema), values_(values.last(schema.arguments().size())) {}

  [[nodiscard]] const std::string& op_name() const { return schema_->name(); }
  [[nodiscard]] std::span<const c10::IValue> all() const { return values_; }
  [[nodiscard]] const at::Tensor& first() const { return values_.front().toTensor(); }

  // None if this overload has no such argument.
  [[nodiscard]] c10::IValue operator[](std::string_view name) const {
    const std::optional<int> index = schema_->argumentIndexWithName(name);
    return index ? values_[*index] : c10::IValue();
  }
  // Undefined if it is absent, or no tensor.
  [[nodiscard]] at::Tensor tensor(std::string_view name) const {
    const c10::IValue value = (*this)[name];
    return value.isTensor() ? value.toTensor() : at::Tensor();
  }

 private:
  const c10::FunctionSchema* schema_;
  std::span<const c10::IValue> values_;
};

class TypeSet {
 public:
  constexpr TypeSet() = default;
  constexpr TypeSet(std::initializer_list<at::ScalarType> types) {
    for (const at::ScalarType type : types) bits_ |= bit_of(type);
  }

  [[nodiscard]] constexpr bool empty() const { return bits_ == 0; }
  [[nodiscard]] constexpr bool contains(at::ScalarType type) const {
    return (bits_ & bit_of(type)) != 0;
  }

 private:
  static_assert(static_cast<int>(at::ScalarType::NumOptions) <= 64);
  static constexpr std::uint64_t bit_of(at::ScalarType type) {
    return std::uint64_t{1} << static_cast<unsigned>(type);
  }

  std::uint64_t bits_ = 0;
};

inline constexpr TypeSet kNarrowFloats{at::kHalf, at::kBFloat16};
inline constexpr TypeSet kIntegersAndBool{at::kBool,  at::kByte, at::kChar,
                                          at::kShort, at::kInt,  at::kLong};

}  // namespace manyrank::pytorch
