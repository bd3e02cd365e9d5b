#include "device/argument_use.h"

#include <map>
#include <sstream>

namespace manyrank::pytorch {
namespace {

struct NamedRule {
  const char* arguments;
  UseRule::Test test;
  const char* tested;
  Use if_so;
  Use otherwise = Use::reads;
};

// By name, for all overloads. Composites such as batch_norm and instance_norm need no entry: they
// reach these ops, or ops whose schemas are exact.
std::multimap<std::string, NamedRule> named_rules() {
  using enum UseRule::Test;
  std::multimap<std::string, NamedRule> rules;
  const auto add = [&](const char* ops, NamedRule rule) {
    std::istringstream words(ops);
    for (std::string op; words >> op;) rules.emplace("aten::" + op, rule);
  };
  const char* const statistics = "running_mean running_var";
  add("native_batch_norm _native_batch_norm_legit", {statistics, is_true, "training", Use::writes});
  add("batch_norm_update_stats", {statistics, always, "", Use::writes});
  add("native_batch_norm_backward", {statistics, is_true, "train", Use::none});
  add("batch_norm_backward", {statistics, is_true, "update", Use::none});
  add("rrelu_with_noise rrelu_with_noise_", {"noise", is_true, "training", Use::writes, Use::none});
  const char* const observer = "_fused_moving_avg_obs_fq_helper";
  add(observer, {"running_min running_max", is_nonzero, "observer_on", Use::writes});
  add(observer, {"scale zero_point", is_nonzero, "fake_quant_on", Use::writes});
  // They store the gradients only after unscaling them, and the optimizer counts the steps.
  add("_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_",
      {"grads", is_given, "grad_scale", Use::writes});
  add("_fused_adagrad_", {"state_steps", always, "", Use::reads});
  return rules;
}

}  // namespace

std::vector<UseRule> use_rules_of(const c10::FunctionSchema& schema) {
  static const auto* const named = new auto(named_rules());
  std::vector<UseRule> rules;
  for (auto [entry, end] = named->equal_range(schema.name()); entry != end; ++entry) {
    const NamedRule& rule = entry->second;
    const std::optional<int> tested = schema.argumentIndexWithName(rule.tested);
    if (!tested && rule.test != UseRule::Test::always) continue;
    std::istringstream words(rule.arguments);
    for (std::string name; words >> name;) {
      const std::optional<int> argument = schema.argumentIndexWithName(name);
      if (!argument) continue;
      rules.push_back({static_cast<std::size_t>(*argument), rule.test,
                       static_cast<std::size_t>(tested.value_or(0)), rule.if_so, rule.otherwise});
    }
  }
  return rules;
}

}  // namespace manyrank::pytorch
