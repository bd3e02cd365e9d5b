#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>

#include "manyrank/sim/device_memory.h"
#include "manyrank/sim/os.h"
#include "manyrank/sim/request.h"
#include "manyrank/sim/topology.h"

namespace manyrank::sim {

// Thrown in a rank that waits after a finding has ended its world. The text is the finding's.
class JobAborted : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Thrown by a watchful wait, once a fault has made a communicator fail.
class CommunicatorError : public std::runtime_error {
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

  // The same two for a caller that reuses its buffers. Within one process they swap contents with
  // the engine, so the request is left with stale values.
  virtual void post_swapping(Request& request) { post(std::move(request)); }
  virtual bool collect_swapping(WaitId id, Reply& reply) {
    std::optional<Reply> collected = collect(id);
    if (collected) reply = std::move(*collected);
    return collected.has_value();
  }
  // Whether Submit::object reaches the fabric, so that a payload need not be encoded.
  [[nodiscard]] virtual bool passes_objects() const { return false; }
};

// What a context and its host tell each other without a message.
struct SharedCounters {
  std::atomic<std::uint64_t> work = 0;   // see TensorWork
  std::atomic<std::uint64_t> scope = 0;  // the host raises it for each new world and each new test
};

// What a host gives to a context.
struct Membership {
  std::unique_ptr<Link> link;
  Topology topology;
  int node = 0;
  DeviceMemory memory;
  Controls controls;
  os::Fd stack_file;                   // where a process writes its stack; see OfferStack
  SharedCounters* counters = nullptr;  // if the host has any
};

// What a context needs from the language that it serves.
class LanguageRuntime {
 public:
  using Embedding = LanguageRuntime;  // for classes that derive from it under its released name

  struct Caller {
    Site site;
    bool bystanders = false;  // see Await
    SiteId id{};              // in place of `site`, if the runtime has interned it
  };

  virtual ~LanguageRuntime() = default;

  virtual Caller caller() { return {}; }
  // The caller's site alone, for every op. It may give up while memory is freed, if a lock is held.
  virtual Site site(bool /*while_freeing*/) { return {}; }
  virtual bool is_in_backward() { return false; }
  // Ends the rank at once, if it is a process. Otherwise all its calls fail from now on.
  virtual void die() {}
  // Calls `attempt` until it returns true, letting the program's other threads run meanwhile.
  // May throw between attempts, as on an interrupt.
  virtual void block(const std::function<bool()>& attempt) {
    while (!attempt()) {
    }
  }
};

using Embedding = LanguageRuntime;

}  // namespace manyrank::sim
