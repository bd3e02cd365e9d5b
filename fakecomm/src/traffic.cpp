#include "traffic.h"

#include <algorithm>

namespace manyrank::fakecomm {
namespace {

// Round figures for NVLink within a node, and for a 200 Gbit/s network between nodes.
constexpr double kLatencySeconds = 5e-6;
constexpr double kBytesPerSecondInNode = 200e9;
constexpr double kBytesPerSecondBetweenNodes = 25e9;

// Returns how long the flow takes.
double add_flow(const Member& from, const Member& to, std::uint64_t bytes, sim::Match& match) {
  if (&from == &to || bytes == 0) return 0;
  match.flows.push_back({from.job_rank, to.job_rank, bytes});
  return static_cast<double>(bytes) /
         (from.node == to.node ? kBytesPerSecondInNode : kBytesPerSecondBetweenNodes);
}

// The elements that `from` sends to the next rank of a ring.
std::uint64_t ring_elements(const Call& call, int from, int size) {
  switch (call.op) {
    case Op::all_reduce:
      return 2 * (size - 1) * call.count / size;
    case Op::all_gather:
    case Op::reduce_scatter:
      return (size - 1) * call.count;
    case Op::broadcast:
      return (from + 1) % size == call.peer ? 0 : call.count;
    case Op::reduce:
      return from == call.peer ? 0 : call.count;
    default:
      return 0;
  }
}

}  // namespace

void add_collective_traffic(const Clique& clique, std::span<const Call* const> calls,
                            sim::Match& match) {
  const Op op = calls[clique.first_present()]->op;
  const int size = clique.size();
  const bool is_direct = op == Op::all_to_all || op == Op::gather || op == Op::scatter;
  for (int from = 0; from < size; ++from) {
    if (calls[from] == nullptr) continue;
    const Call& call = *calls[from];
    const auto send = [&](int to, std::uint64_t elements) {
      return add_flow(clique.members[from], clique.members[to], elements * size_of(call.type),
                      match);
    };
    double seconds = send((from + 1) % size, ring_elements(call, from, size));
    if (op == Op::gather) seconds += send(call.peer, call.count);
    if (op == Op::all_to_all || (op == Op::scatter && from == call.peer)) {
      for (int to = 0; to < size; ++to) seconds += send(to, call.block(call.in, to).count);
    }
    match.seconds = std::max(match.seconds, seconds);
  }
  match.seconds += kLatencySeconds * (is_direct ? 1 : (op == Op::all_reduce ? 2 : 1) * (size - 1));
}

void add_pair_traffic(const Member& sender, const Member& receiver, const Call& send,
                      sim::Match& match) {
  match.seconds =
      kLatencySeconds + add_flow(sender, receiver, send.count * size_of(send.type), match);
}

}  // namespace manyrank::fakecomm
