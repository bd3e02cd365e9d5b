#pragma once

#include <functional>
#include <map>
#include <memory>

#include "device/generator.h"

namespace manyrank::pytorch {

// The random numbers of a CUDA graph. Each replay draws from where its generators stand then, as
// the same ops would without a graph. A capture advances them only until it ends, which tells how
// far into a replay's numbers each op begins.
class GraphDraws {
 public:
  // Offsets count from here. A generator that is not named so is added at its first draw.
  void add(const at::Generator& generator) { source_of(generator); }
  // Call before a captured op draws. The result makes that op's generator in each replay.
  std::function<at::Generator()> note_draw(const at::Generator& generator);
  void end_capture();
  void begin_replay();

 private:
  struct Source {
    at::Generator generator;  // shares the state
    PhiloxState start;        // of the capture, and later of the last replay
    std::uint64_t words = 0;  // that a replay takes
  };

  const std::shared_ptr<Source>& source_of(const at::Generator& generator);

  std::map<const void*, std::shared_ptr<Source>> sources_;  // by state_identity()
};

}  // namespace manyrank::pytorch
