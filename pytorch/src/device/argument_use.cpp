#include "device/argument_use.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <iterator>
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

// One for each of its arguments that this overload has.
std::vector<UseRule> rules_for(const c10::FunctionSchema& schema, const NamedRule& rule) {
  std::vector<UseRule> rules;
  const std::optional<int> tested = schema.argumentIndexWithName(rule.tested);
  if (!tested && rule.test != UseRule::Test::always) return rules;
  std::istringstream words(rule.arguments);
  for (std::string name; words >> name;) {
    const std::optional<int> argument = schema.argumentIndexWithName(name);
    if (!argument) continue;
    rules.push_back({static_cast<std::size_t>(*argument), rule.test,
                     static_cast<std::size_t>(tested.value_or(0)), rule.if_so, rule.otherwise});
  }
  return rules;
}

}  // namespace

std::vector<UseRule> use_rules_of(const c10::FunctionSchema& schema) {
  static const auto* const named = new auto(named_rules());
  std::vector<UseRule> rules;
  for (auto [entry, end] = named->equal_range(schema.name()); entry != end; ++entry) {
    std::ranges::copy(rules_for(schema, entry->second), std::back_inserter(rules));
  }
  return rules;
}

std::vector<std::string> unknown_use_rules() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  std::multimap<std::string, NamedRule> unmet = named_rules();
  for (const c10::OperatorName& id : dispatcher.getAllOpNames()) {
    const auto op = unmet.contains(id.name) ? dispatcher.findSchema(id) : std::nullopt;
    if (!op) continue;
    std::erase_if(unmet, [&](const auto& entry) {
      const std::string_view names = entry.second.arguments;
      return entry.first == id.name && std::ssize(rules_for(op->schema(), entry.second)) ==
                                           std::ranges::count(names, ' ') + 1;
    });
  }
  std::vector<std::string> unknown;
  unknown.reserve(unmet.size());
  for (const auto& [op, rule] : unmet) unknown.push_back(op + "(" + rule.arguments + ")");
  return unknown;
}

}  // namespace manyrank::pytorch
