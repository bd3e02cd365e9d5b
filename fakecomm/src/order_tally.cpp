#include "order_tally.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "manyrank/sim/explanation.h"
#include "orders/algorithms.h"
#include "orders/schedule.h"

namespace manyrank::fakecomm {
namespace {

bool depends_on_order(const Call& call) {
  return is_floating(call.type) && call.reduce_op != ReduceOp::min &&
         call.reduce_op != ReduceOp::max;
}

std::string name_example(const std::tuple<std::uint64_t, Op, int>& example) {
  const auto& [bytes, op, ranks] = example;
  return fmt::format("{} of {} on {} ranks", name_of(op), sim::counted(bytes, "byte"), ranks);
}

nlohmann::ordered_json describe_logged(const LoggedCommunicator& logged) {
  const auto is_whole_ring = [](const std::vector<int>& ring) { return !ring.empty(); };
  const auto is_whole_tree = [](const Tree& tree) { return !tree.children.empty(); };
  return {{"ranks", logged.ranks},
          {"nodes", logged.nodes},
          {"channels", logged.channels},
          {"rings", std::ranges::count_if(logged.rings, is_whole_ring)},
          {"trees", std::ranges::count_if(logged.trees, is_whole_tree)},
          {"sizes", logged.choices.size()}};
}

}  // namespace

void OrderTally::add_communicator(const Profile& profile) {
  if (profile.like.empty() || log_) return;
  try {
    log_ = recall_nccl_log(profile.like);
  } catch (const std::invalid_argument&) {  // each call will have that as its obstacle
    log_ = std::make_shared<NcclLog>();
  }
}

void OrderTally::add(const Profile& profile, const Call& call, int ranks,
                     const PlannedCall& planned) {
  if (ranks == 1) return;
  if (profile.like.empty()) {
    if (!planned.obstacle.empty() && depends_on_order(call)) notices_.insert(planned.obstacle);
  } else if (!depends_on_order(call)) {
    orderless_ += ranks;
  } else if (planned.obstacle.empty()) {
    followed_ += ranks;
    for (const std::string& assumption : planned.assumptions) assumptions_[assumption] += ranks;
  } else {
    not_followed_ += ranks;
    Obstacle& obstacle = obstacles_[planned.obstacle];
    const std::tuple example(bytes_of(call), call.op, ranks);
    if (obstacle.calls == 0 || example < obstacle.example) obstacle.example = example;
    obstacle.calls += ranks;
  }
}

void OrderTally::add_to(sim::Report& report) const {
  report.notices.insert(notices_.begin(), notices_.end());
  if (log_) report.sections.push_back({"like", to_json(), to_text()});
}

std::string OrderTally::to_json() const {
  using Json = nlohmann::ordered_json;
  Json json{{"nccl", log_->version != 0 ? Json(name_of_version(log_->version)) : Json()},
            {"followed", followed_},
            {"not_followed", not_followed_},
            {"same_in_any_order", orderless_},
            {"reasons", Json::array()},
            {"assumptions", Json::array()},
            {"communicators", Json::array()}};
  for (const auto& [reason, obstacle] : obstacles_) {
    json["reasons"].push_back({{"reason", reason},
                               {"calls", obstacle.calls},
                               {"example", name_example(obstacle.example)}});
  }
  for (const auto& [assumption, calls] : assumptions_) {
    json["assumptions"].push_back({{"assumption", assumption}, {"calls", calls}});
  }
  for (const LoggedCommunicator& logged : log_->communicators) {
    json["communicators"].push_back(describe_logged(logged));
  }
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string OrderTally::to_text() const {
  std::string text = fmt::format(
      "manyrank: {} followed the log{}, and {} could not", sim::counted(followed_, "reduction"),
      log_->version != 0 ? " of NCCL " + name_of_version(log_->version) : "", not_followed_);
  if (orderless_ != 0) text += fmt::format("; {} more are the same in any order", orderless_);
  for (const auto& [reason, obstacle] : obstacles_) {
    text += fmt::format("\n  {} could not, such as {}: {}", obstacle.calls,
                        name_example(obstacle.example), reason);
  }
  for (const auto& [assumption, calls] : assumptions_) {
    text += fmt::format("\n  {} assume {}", calls, assumption);
  }
  return text + "\n";
}

}  // namespace manyrank::fakecomm
