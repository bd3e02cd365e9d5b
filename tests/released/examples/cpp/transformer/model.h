#pragma once

// A small transformer as plain functions of named tensors, and its data.

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <string>

namespace transformer {

inline constexpr int kVocabulary = 31;
inline constexpr int kHeads = 6;
inline constexpr int kHeadWidth = 4;
inline constexpr int kWidth = kHeads * kHeadWidth;
inline constexpr int kLength = 8;

using Weights = std::map<std::string, at::Tensor>;
using Layer = std::function<at::Tensor(const at::Tensor&)>;
// Makes the linear layer whose weights begin with that name, such as "blocks.0.query.".
using MakeLinear = std::function<Layer(const std::string& name)>;

// All of the model, the same for one seed on any rank. Names begin with "embed.", "blocks.N." or
// "head.".
Weights initial_weights(int layers, int seed, at::TensorOptions options);

Layer whole_linear(const Weights& weights, const std::string& name);

// From tokens to activations, through the blocks, to logits.
Layer embedding(const Weights& weights);
Layer block(const Weights& weights, const std::string& name, const MakeLinear& linear);
Layer head(const Weights& weights);

// The global batch of a step. The task is to give each token's successor.
at::Tensor tokens_for(int step, int seed, std::int64_t samples, at::Device device);
at::Tensor loss_of(const at::Tensor& logits, const at::Tensor& tokens);

}  // namespace transformer
