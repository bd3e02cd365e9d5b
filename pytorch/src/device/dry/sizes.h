#pragma once

// The rules for ops whose results have sizes that depend on values. The arguments are on the CPU.

#include "device/dry/contents.h"
#include "device/op.h"

namespace manyrank::pytorch::dry {

// While one of these lives, each of the op's masks that was not computed selects all its elements.
class GuessedSizes {
 public:
  GuessedSizes(const TensorOp& op, std::span<const c10::IValue> arguments);
  GuessedSizes(const GuessedSizes&) = delete;
  GuessedSizes& operator=(const GuessedSizes&) = delete;
  ~GuessedSizes();

  // Whether a size depends on values that are not real.
  [[nodiscard]] bool are_any() const { return are_any_; }

 private:
  std::vector<std::pair<Block, Contents>> masks_;  // as they were
  bool are_any_ = false;
};

// Takes the place of make_results() for an op whose Meta kernel cannot know its sizes. If it
// returns false, it has at most changed the arguments into some that the Meta kernel takes.
bool make_sized_results(const TensorOp& op, torch::jit::Stack& stack);

}  // namespace manyrank::pytorch::dry
