#pragma once

#include <optional>
#include <set>
#include <vector>

#include "common/per_context.h"
#include "common/recycling.h"
#include "manyrank/sim/engine.h"

namespace manyrank::sim {

// The unfinished transfers of a job, and which of them must finish before which may start.
class TransferGraph {
 public:
  using Node = ContextState::Transfer;
  using Nodes = RecyclingMap<Ticket, Node>;

  // Takes the request's contents, and leaves stale ones.
  void add(ContextId context, Submit& request);
  // Marks a transfer that waits for no other as started. Nothing if there is none.
  std::optional<TransferId> start_next();
  // Its request stays readable until the next add().
  void finish(TransferId transfer, Bytes result);
  // Frees the buffers that are kept for the next transfers of a context that will have none.
  void retire(ContextId context) { queues_[context] = {}; }
  // A failed communicator keeps the transfer from finishing.
  void mark_broken(TransferId transfer) {
    queues_[transfer.context].broken.insert(transfer.ticket);
  }

  [[nodiscard]] const Nodes& of(ContextId context) const { return queues_[context].nodes; }
  // The transfer must be unfinished.
  const Node& operator[](TransferId transfer) const {
    return *of(transfer.context).find(transfer.ticket);
  }
  [[nodiscard]] const std::set<Ticket>& broken(ContextId context) const {
    return queues_[context].broken;
  }
  // Whether one of these is broken, or comes after one that is.
  [[nodiscard]] bool waits_for_broken(ContextId context, std::vector<Ticket> tickets) const;
  // What has finished and is in no reply yet.
  std::vector<Completion>& completions(ContextId context) { return queues_[context].completions; }

 private:
  struct Queues {
    Nodes nodes;
    RecyclingMap<LaneId, Ticket> lane_tails;  // the last unfinished transfer of each lane
    std::set<Ticket> broken;
    std::vector<Completion> completions;
  };

  PerContext<Queues> queues_;
  Fifo<TransferId> ready_;
};

}  // namespace manyrank::sim
