#pragma once

#include <mutex>
#include <optional>

#include "api.h"
#include "manyrank/fakecomm/communicator.h"

namespace manyrank::nccl {

// A process's place in the engine's worlds. A world is the family of a communicator: those that are
// split from it, and those that its processes create while it lives. Thread ranks and fiber ranks
// have one world for their whole life. Thread-safe.
class Families {
 public:
  static Families& get() { return session().parts.get<Families>(); }

  // Each communicator begins with one of these two. They return its member's rank in findings.
  int add_root(const fakecomm::Invitation& invitation);
  int add_child(const fakecomm::Invitation& invitation);
  // After its last communicator, the process starts clean.
  void remove();

 private:
  std::mutex mutex_;
  int live_ = 0;
  std::optional<sim::Identify> first_;  // while there are live ones
};

}  // namespace manyrank::nccl
