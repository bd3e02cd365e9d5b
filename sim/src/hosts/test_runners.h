#pragma once

#include <map>
#include <string>

#include "hosts/channel.h"
#include "manyrank/sim/engine.h"

namespace manyrank::sim {

// The processes of a job that run tests. A context works for the nearest of them among its own
// process and its ancestors. An inherited variable could not say so, since pools outlive a test.
class TestRunners {
 public:
  explicit TestRunners(Engine& engine) : engine_(engine) {}

  void add_context(ContextId id, int process);
  void remove_context(ContextId id) { contexts_.erase(id); }
  void add_runner(int process);
  void remove_runner(int process) { tests_.erase(process); }
  [[nodiscard]] bool works_for(ContextId id, int runner) const {
    return contexts_.contains(id) && contexts_.at(id).runner == runner;
  }
  std::string answer(int runner, const TestRequest& request);

 private:
  struct Worker {
    int process = 0;
    int runner = 0;  // none
  };

  void find_runner_of(ContextId id);
  void tell_engine(ContextId id);

  Engine& engine_;
  std::map<int, Test> tests_;  // by the runner's process
  std::map<ContextId, Worker> contexts_;
  std::uint64_t runs_ = 0;
};

}  // namespace manyrank::sim
