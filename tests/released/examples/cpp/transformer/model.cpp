#include "model.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include <cmath>

namespace transformer {
namespace {

Layer norm(const Weights& weights, const std::string& name) {
  return [weight = weights.at(name + "weight"), bias = weights.at(name + "bias")](
             const at::Tensor& x) { return at::layer_norm(x, {kWidth}, weight, bias); };
}

// The head count is inferred, because under tensor parallelism a rank has only some heads.
at::Tensor split_heads(const at::Tensor& x) {
  return x.unflatten(-1, {-1, kHeadWidth}).transpose(1, 2);
}

}  // namespace

Weights initial_weights(int layers, int seed, at::TensorOptions options) {
  // Not the default generator, which ranks that are threads would share.
  const at::Generator generator = at::detail::createCPUGenerator(seed);
  Weights weights;
  const auto draw = [&](const std::string& name, at::IntArrayRef shape, double scale,
                        double mean = 0) {
    weights[name] =
        at::randn(shape, generator, at::kDouble).mul(scale).add(mean).to(options).requires_grad_();
  };
  const auto add_linear = [&](const std::string& name, int in, int out) {
    draw(name + "weight", {out, in}, 1 / std::sqrt(in));
    draw(name + "bias", {out}, 0.1);
  };
  const auto add_norm = [&](const std::string& name) {
    draw(name + "weight", {kWidth}, 0.1, 1);
    draw(name + "bias", {kWidth}, 0.1);
  };
  draw("embed.weight", {kVocabulary, kWidth}, 1);
  for (int layer = 0; layer < layers; ++layer) {
    const std::string name = c10::str("blocks.", layer, ".");
    for (const char* part : {"query.", "key.", "value.", "mix."})
      add_linear(name + part, kWidth, kWidth);
    add_linear(name + "up.", kWidth, 2 * kWidth);
    add_linear(name + "down.", 2 * kWidth, kWidth);
    for (const char* part : {"norm1.", "norm2."}) add_norm(name + part);
  }
  add_norm("head.norm.");
  add_linear("head.out.", kWidth, kVocabulary);
  return weights;
}

Layer whole_linear(const Weights& weights, const std::string& name) {
  return [weight = weights.at(name + "weight"), bias = weights.at(name + "bias")](
             const at::Tensor& x) { return at::linear(x, weight, bias); };
}

Layer embedding(const Weights& weights) {
  return [table = weights.at("embed.weight")](const at::Tensor& tokens) {
    return at::embedding(table, tokens);
  };
}

Layer block(const Weights& weights, const std::string& name, const MakeLinear& linear) {
  std::map<std::string, Layer> parts;
  for (const char* part : {"query.", "key.", "value.", "mix.", "up.", "down."})
    parts[part] = linear(name + part);
  for (const char* part : {"norm1.", "norm2."}) parts[part] = norm(weights, name + part);
  return [parts](const at::Tensor& input) {
    const at::Tensor normed = parts.at("norm1.")(input);
    const at::Tensor query = split_heads(parts.at("query.")(normed));
    const at::Tensor key = split_heads(parts.at("key.")(normed));
    const at::Tensor value = split_heads(parts.at("value.")(normed));
    const at::Tensor attended =
        at::scaled_dot_product_attention(query, key, value, {}, 0, /*is_causal=*/true);
    const at::Tensor x = input.add(parts.at("mix.")(attended.transpose(1, 2).flatten(2)));
    return x.add(parts.at("down.")(at::gelu(parts.at("up.")(parts.at("norm2.")(x)))));
  };
}

Layer head(const Weights& weights) {
  return [normed = norm(weights, "head.norm."),
          out = whole_linear(weights, "head.out.")](const at::Tensor& x) { return out(normed(x)); };
}

at::Tensor tokens_for(int step, int seed, std::int64_t samples, at::Device device) {
  const at::Generator generator =
      at::detail::createCPUGenerator((std::uint64_t{1} + seed) * 1000 + step);
  return at::randint(kVocabulary, {samples, kLength}, generator, at::kLong).to(device);
}

at::Tensor loss_of(const at::Tensor& logits, const at::Tensor& tokens) {
  const at::Tensor wide = logits.to(promoteTypes(logits.scalar_type(), at::kFloat));
  return at::cross_entropy_loss(wide.flatten(0, 1), tokens.add(1).remainder(kVocabulary).flatten());
}

}  // namespace transformer
