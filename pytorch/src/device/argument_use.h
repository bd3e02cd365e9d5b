#pragma once

// How ops use their tensor arguments, where that is not what their schemas declare.

#include <ATen/core/function_schema.h>

#include <cstdint>
#include <vector>

namespace manyrank::pytorch {

enum class Use : std::uint8_t { none, reads, writes };

// The use of one argument, as it depends on another. Both are positions in the schema.
struct UseRule {
  enum class Test : std::uint8_t {
    always,
    is_true,     // a bool
    is_given,    // an optional tensor
    is_nonzero,  // a tensor of one integer
  };

  std::size_t argument = 0;
  Test test = Test::always;
  std::size_t tested = 0;
  Use if_so = Use::reads;
  Use otherwise = Use::reads;
};

// Empty for nearly all ops.
std::vector<UseRule> use_rules_of(const c10::FunctionSchema& schema);
// The rules that fit no overload in this torch, each as "OP(ARGUMENTS)".
std::vector<std::string> unknown_use_rules();

}  // namespace manyrank::pytorch
