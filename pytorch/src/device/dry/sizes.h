#pragma once

// The rules for ops whose results have sizes that depend on values. The arguments are on the CPU.

#include "device/op.h"

namespace manyrank::pytorch::dry {

// Makes each mask that was not computed select all of its elements. Returns whether a size depends
// on values that are not real.
bool settle_sizes(const TensorOp& op, std::span<const c10::IValue> arguments);

// Takes the place of make_results() for an op whose Meta kernel cannot know its sizes. If it
// returns false, it has at most changed the arguments into some that the Meta kernel takes.
bool make_sized_results(const TensorOp& op, torch::jit::Stack& stack);

}  // namespace manyrank::pytorch::dry
