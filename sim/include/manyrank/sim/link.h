#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>

#include "manyrank/sim/device_memory.h"
#include "manyrank/sim/request.h"
#include "manyrank/sim/topology.h"

namespace manyrank::sim {

// Thrown in a rank that waits after a finding has ended the job. The text is the finding's.
class JobAborted : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A context's way to the engine. Each kind of rank has its own. Thread-safe.
class Link {
 public:
  virtual ~Link() = default;

  // Delivers the request. Requests arrive in the order of these calls.
  virtual void post(Request request) = 0;
  // The reply to a posted Await, or nothing if it does not come within a moment.
  virtual std::optional<Reply> collect(WaitId id) = 0;
};

// What a host gives to a context.
struct Membership {
  std::unique_ptr<Link> link;
  Topology topology;
  int node = 0;
  DeviceMemory memory;
};

// What a context needs from the language that it serves.
class Embedding {
 public:
  struct Caller {
    Site site;
    bool bystanders = false;  // see Await
  };

  virtual ~Embedding() = default;

  virtual Caller caller() { return {}; }
  // Calls `attempt` until it returns true, letting the program's other threads run meanwhile.
  // May throw between attempts, as on an interrupt.
  virtual void block(const std::function<bool()>& attempt) {
    while (!attempt()) {
    }
  }
};

}  // namespace manyrank::sim
