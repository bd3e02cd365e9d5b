#include "engine/transfer_graph.h"

#include <algorithm>

namespace manyrank::sim {

void TransferGraph::add(ContextId context, Submit& request) {
  Queues& own = queues_[context];
  const Ticket ticket = request.ticket;
  for (const LaneId lane : request.lanes) {
    if (Ticket* const tail = own.lane_tails.find(lane)) {
      request.after.push_back(std::exchange(*tail, ticket));
    } else {
      own.lane_tails.add(lane) = ticket;
    }
  }
  std::erase_if(request.after, [&](Ticket other) { return !own.nodes.contains(other); });
  for (const Ticket other : request.after) own.nodes.find(other)->dependents.push_back(ticket);
  if (request.after.empty()) ready_.push({context, ticket});

  Node& node = own.nodes.add(ticket);
  std::swap(node.request, request);
  node.dependents.clear();
  node.started = false;
}

std::optional<TransferId> TransferGraph::start_next() {
  while (!ready_.empty()) {
    const TransferId next = ready_.front();
    ready_.pop();
    Node* const node = queues_[next.context].nodes.find(next.ticket);
    if (node == nullptr) continue;  // cancelled
    node->started = true;
    return next;
  }
  return std::nullopt;
}

void TransferGraph::finish(TransferId transfer, Bytes result) {
  Queues& own = queues_[transfer.context];
  const Node& done = own.nodes.remove(transfer.ticket);
  for (const Ticket ticket : done.dependents) {
    Node* const dependent = own.nodes.find(ticket);
    if (dependent == nullptr) continue;  // cancelled
    std::vector<Ticket>& after = dependent->request.after;
    if (std::erase(after, transfer.ticket) != 0 && after.empty()) {
      ready_.push({transfer.context, ticket});
    }
  }
  for (const LaneId lane : done.request.lanes) {
    const Ticket* const tail = own.lane_tails.find(lane);
    if (tail != nullptr && *tail == transfer.ticket) own.lane_tails.remove(lane);
  }
  if (!own.broken.empty()) own.broken.erase(transfer.ticket);
  own.completions.push_back({transfer.ticket, std::move(result)});
}

bool TransferGraph::waits_for_broken(ContextId context, std::vector<Ticket> tickets) const {
  const Queues& own = queues_[context];
  for (std::set<Ticket> seen; !own.broken.empty() && !tickets.empty();) {
    const Ticket ticket = tickets.back();
    tickets.pop_back();
    const Node* const node = own.nodes.find(ticket);
    if (node == nullptr || !seen.insert(ticket).second) continue;
    if (own.broken.contains(ticket)) return true;
    std::ranges::copy(node->request.after, std::back_inserter(tickets));
  }
  return false;
}

}  // namespace manyrank::sim
