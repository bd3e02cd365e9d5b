#pragma once

#include <span>

#include "common/per_context.h"
#include "common/recycling.h"
#include "engine/context_table.h"
#include "engine/transfer_graph.h"
#include "engine/worlds.h"

namespace manyrank::sim {

// The Await requests that have no answer yet, and the replies that the host has not fetched.
class HeldThreads {
 public:
  HeldThreads(const ContextTable& contexts, TransferGraph& transfers, const Worlds& worlds)
      : contexts_(contexts), transfers_(transfers), worlds_(worlds) {}

  // Takes the request's contents, and leaves stale ones.
  void add(ContextId id, Await& request) { std::swap(own_[id].waits.add(), request); }
  // Ends a wait early: `why` is Hold::withdrawn or Hold::timed_out.
  void withdraw(ContextId id, WaitId wait, Hold why = Hold::withdrawn);
  void forget(ContextId id) { own_[id].waits.clear(); }
  // The context's next reply will say so.
  void note_fault_fired(ContextId id) { own_[id].fault_fired = true; }
  [[nodiscard]] bool has_fault_fired(ContextId id) const { return own_[id].fault_fired; }

  // Replies to the waits that are over, or to all once its world has a verdict. A context that may
  // not run gets a reply only to a wait that it has withdrawn.
  void answer(ContextId id, bool may_run);
  void deliver_replies(const std::function<void(ContextId, Reply&)>& deliver);

  [[nodiscard]] std::span<const Await> of(ContextId id) const {
    return {own_[id].waits.begin(), own_[id].waits.size()};
  }
  [[nodiscard]] bool is_over(ContextId id, const Await& wait) const;
  [[nodiscard]] bool has_free_thread(ContextId id) const {
    const auto held = std::ssize(own_[id].waits);
    return held == 0 || held < contexts_[id].threads;
  }

 private:
  struct OfContext {
    RecyclingList<Await> waits;
    bool fault_fired = false;
  };

  const ContextTable& contexts_;
  TransferGraph& transfers_;
  const Worlds& worlds_;
  PerContext<OfContext> own_;
  RecyclingList<std::pair<ContextId, Reply>> replies_;
};

}  // namespace manyrank::sim
