#include "hosts/test_runners.h"

#include <algorithm>

#include "os/processes.h"

namespace manyrank::sim {

void TestRunners::add_context(ContextId id, int process) {
  contexts_[id] = {process};
  if (!tests_.empty()) find_runner_of(id);
}

void TestRunners::add_runner(int process) {
  tests_[process] = {};
  engine_.separate_worlds();
  for (const auto& [id, worker] : contexts_) find_runner_of(id);
}

std::string TestRunners::answer(int runner, const TestRequest& request) {
  if (std::holds_alternative<ReportTest>(request)) {
    return engine_.report_of_test(tests_[runner].run).to_json();
  }
  const auto* const begin = std::get_if<BeginTest>(&request);
  if (begin != nullptr) tests_[runner] = {++runs_, begin->id, begin->excused};
  for (const auto& [id, worker] : contexts_) {
    if (begin != nullptr && worker.runner == runner) tell_engine(id);
    if (begin != nullptr || worker.process != runner) continue;
    const auto& [site, error] = std::get<FailTest>(request);
    engine_.note_failed_test(id, site, error);
  }
  return "";
}

void TestRunners::find_runner_of(ContextId id) {
  const std::vector<int> lineage = os::lineage_of(contexts_.at(id).process);
  const auto nearest = std::ranges::find_if(lineage, [&](int one) { return tests_.contains(one); });
  if (nearest == lineage.end()) return;
  contexts_.at(id).runner = *nearest;
  tell_engine(id);
}

void TestRunners::tell_engine(ContextId id) {
  const Worker& worker = contexts_.at(id);
  Test test = tests_.at(worker.runner);
  test.runs_here = worker.process == worker.runner;
  engine_.note_test(id, std::move(test));
}

}  // namespace manyrank::sim
