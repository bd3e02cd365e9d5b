#pragma once

#include <functional>
#include <map>
#include <optional>

#include "manyrank/sim/engine.h"
#include "os/processes.h"

namespace manyrank::sim {

// Runs the program's own timeouts. It looks at the ranks that others wait for, and tells the engine
// how long each has been busy with what a GPU would not speed up.
class ProgramClock {
 public:
  struct Activity {
    int process = 0;
    std::uint64_t work = 0;  // see TensorWork
  };
  // Gives nothing for a context that cannot be watched, which is then taken to run tensor ops.
  using ReadActivity = std::function<std::optional<Activity>(ContextId)>;

  explicit ProgramClock(ReadActivity read_activity) : read_activity_(std::move(read_activity)) {}

  // How often check() has something to do, in seconds.
  static double interval(const Engine& engine);

  void note_wait(ContextId id) {
    if (!samples_.empty()) samples_.erase(id);
  }
  void check(Engine& engine, double now);

 private:
  struct Sample {
    std::uint64_t work = 0;
    std::optional<os::ThreadTimes> times;
  };

  static double time_elsewhere(const Sample& before, const Sample& after, double seconds);

  ReadActivity read_activity_;
  double last_ = 0;
  std::map<ContextId, Sample> samples_;  // from the last look, of those that have not waited since
};

}  // namespace manyrank::sim
