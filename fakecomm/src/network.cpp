// Matching. Collectives match by their order in a communicator; sends and receives by their order
// between two of its members. A transfer finishes when all of its calls have.

#include "manyrank/fakecomm/network.h"

#include <algorithm>

#include "absent_ranks.h"
#include "children.h"
#include "clique.h"
#include "common/per_context.h"
#include "connector.h"
#include "departures.h"
#include "gloo_matcher.h"
#include "manyrank/sim/by_context.h"
#include "manyrank/sim/wire.h"
#include "mismatch.h"
#include "move_data.h"
#include "observe.h"
#include "open_waits.h"
#include "order_tally.h"
#include "rendezvous.h"

namespace manyrank::fakecomm {
namespace {

using sim::Engine;
using sim::TransferId;

class Network final : public sim::Fabric {
 public:
  void start(Engine& engine, TransferId transfer, const sim::Submit& request) override {
    if (const auto* const calls = std::any_cast<CallList>(&request.object)) {
      if (activate(engine, transfer, request, calls->size()) == nullptr) return;
      return post_all(engine, transfer, {calls->begin(), calls->end()});
    }
    auto payload = sim::wire::decode<Payload>(request.payload);
    std::visit([&](auto& what) { start(engine, transfer, request, std::move(what)); }, payload);
  }

  [[nodiscard]] bool takes_objects() const override { return true; }

  void cancel(TransferId transfer) override {
    rendezvous_.leave(transfer);
    gloo_.cancel(transfer);
    open_waits_.remove(transfer);
    connector_.cancel(transfer);
    departures_.cancel(transfer);
    const Active* const active = active_[transfer.context].find(transfer.ticket);
    if (active == nullptr) return;
    // A lane has one started transfer at a time, so all that these members posted is its.
    for (const Endpoint& endpoint : active->endpoints) {
      Member& member = endpoint.member();
      if (!member.collectives.empty()) --endpoint.clique->arrived;
      member.collectives.clear();
      member.sends = {};
      member.receives = {};
    }
    deactivate(transfer);
  }

  void sever(Engine& engine, sim::ContextId context, sim::LaneId lane) override {
    const Endpoint* const endpoint = endpoints_.find(context, lane);
    if (endpoint == nullptr) return;
    Clique& clique = *endpoint->clique;
    clique.has_failed_member = endpoint->member().failed = true;
    for (const Member& member : clique.members) mark_broken(engine, clique, member);
    connector_.advance(engine, clique);
    departures_.advance(engine, clique);
  }

  [[nodiscard]] std::vector<sim::StuckCall> explain(const Engine& engine,
                                                    TransferId transfer) const override {
    if (auto opening = rendezvous_.explain(engine, transfer)) return {*opening};
    if (auto call = gloo_.explain(engine, transfer)) return {*call};
    if (auto wait = open_waits_.explain(engine, transfer)) return {*wait};
    if (auto departure = departures_.explain(transfer)) return {*departure};
    std::vector<sim::StuckCall> calls = connector_.explain(engine, transfer);
    const Active* const active = active_[transfer.context].find(transfer.ticket);
    if (active == nullptr) return calls;
    for (const Endpoint& endpoint : active->endpoints) explain(endpoint, calls);
    return calls;
  }

  [[nodiscard]] std::optional<sim::Finding> diagnose(const Engine& engine) const override {
    for (const auto& own : endpoints_.maps()) {
      for (const auto& [lane, endpoint] : *own) {
        if (endpoint.rank != endpoint.clique->first_present() || endpoint.clique->revoked ||
            endpoint.clique->has_failed_member)
          continue;
        if (!engine.is_in_current_world(endpoint.member().context)) continue;
        if (auto finding = diagnose(engine, *endpoint.clique)) return finding;
      }
    }
    return gloo_.diagnose(engine);
  }

  void add_to(sim::Report& report) const override {
    tally_.add_to(report);
    missed_.add_to(report);
  }

 private:
  // A started transfer of calls.
  struct Active {
    std::vector<Endpoint> endpoints;
    std::size_t calls_left = 0;
    std::vector<Call> decoded;  // its calls, unless its request has them as an object
    Split split;
  };

  // Compares the members' next collectives, also those that wait for their connections.
  [[nodiscard]] std::optional<sim::Finding> diagnose(const Engine& engine,
                                                     const Clique& clique) const {
    const std::map<int, const Call*> held = connector_.held_collectives(clique);
    if (held.empty() && clique.arrived == 0) return std::nullopt;
    Clique seen{.name = clique.name, .collectives_done = clique.collectives_done};
    for (const Member& member : clique.members) {
      const Call* call = member.oldest_collective();
      if (call == nullptr && held.contains(seen.size())) call = held.at(seen.size());
      seen.members.push_back({member.context, member.lane, member.job_rank});
      // One that is in another world has stayed behind with that world's verdict.
      if (call == nullptr || !engine.is_in_current_world(member.context)) continue;
      seen.members.back().collectives.push({.call = call});
      ++seen.arrived;
    }
    return check_collective(engine, seen);
  }

  void start(Engine& engine, TransferId transfer, const sim::Submit& request, Open open) {
    auto formed = rendezvous_.arrive(engine, transfer, request, std::move(open));
    if (!formed) return;
    const std::vector<Place> places = found(engine, std::move(formed->clique));
    engine.met(formed->transfers);
    for (std::size_t index = 0; index < places.size(); ++index) {
      engine.finish(formed->transfers[index], sim::wire::encode(places[index]));
    }
  }

  void start(Engine& engine, TransferId transfer, const sim::Submit& request, Revoke /*revoke*/) {
    if (const Endpoint* const endpoint = endpoints_.find(transfer.context, request.lanes.at(0))) {
      endpoint->clique->revoked = true;
      departures_.advance(engine, *endpoint->clique);
    }
    engine.finish(transfer);
  }

  void start(Engine& engine, TransferId transfer, const sim::Submit& request, Connect connect) {
    if (const Endpoint* const endpoint = endpoints_.find(transfer.context, connect.communicator))
      return connector_.begin(engine, transfer, *endpoint, request, std::move(connect));
    engine.finish(transfer, sim::wire::encode(true));  // the calls themselves are reported
  }

  void start(Engine& engine, TransferId transfer, const sim::Submit& request, Finalize finalize) {
    if (const Endpoint* const endpoint = endpoints_.find(transfer.context, request.lanes.at(0))) {
      endpoint->member().is_finalized = true;
      departures_.advance(engine, *endpoint->clique);
      if (finalize.may_wait && !Departures::needs_of(engine, *endpoint).empty())
        return engine.finish(transfer, sim::wire::encode(true));
    }
    engine.finish(transfer);
  }

  void start(Engine& engine, TransferId transfer, const sim::Submit& request, Close close) {
    rendezvous_.forget(transfer.context, request.lanes.at(0));
    if (const Endpoint* const endpoint = endpoints_.find(transfer.context, request.lanes.at(0))) {
      endpoint->clique->has_lost_member = endpoint->member().has_left = true;
      connector_.advance(engine, *endpoint->clique);
      departures_.advance(engine, *endpoint->clique);
      if (close.may_wait && !Departures::needs_of(engine, *endpoint).empty())
        return engine.finish(transfer, sim::wire::encode(true));
    }
    endpoints_[transfer.context].erase(request.lanes.at(0));
    engine.finish(transfer);
  }

  void start(Engine& engine, TransferId transfer, const sim::Submit& request, Depart depart) {
    const Endpoint* const endpoint = endpoints_.find(transfer.context, depart.communicator);
    if (endpoint == nullptr) return engine.finish(transfer);
    const Endpoint departing = *endpoint;
    if (departing.member().has_left) endpoints_[transfer.context].erase(depart.communicator);
    departures_.add(engine, transfer, departing, request.site);
  }

  void start(Engine& engine, TransferId transfer, const sim::Submit& request, Split split) {
    Active* const active = activate(engine, transfer, request, 1);
    if (active == nullptr) return;
    active->decoded = {{.op = Op::split, .site = request.site}};
    active->split = std::move(split);
    post(engine, endpoints_[transfer.context].at(request.lanes.at(0)),
         {transfer, active->decoded.data(), &active->split});
  }

  void start(Engine& engine, TransferId transfer, const sim::Submit& request,
             std::vector<Call> calls) {
    if (calls.empty()) return engine.finish(transfer);
    Active* const active = activate(engine, transfer, request, calls.size());
    if (active == nullptr) return;
    active->decoded = std::move(calls);
    post_all(engine, transfer, active->decoded);
  }

  void start(Engine& engine, TransferId transfer, const sim::Submit& /*request*/,
             const JoinGloo& join) {
    gloo_.join(engine, transfer, join);
  }

  void start(Engine& engine, TransferId transfer, const sim::Submit& /*request*/, StepGloo step) {
    gloo_.step(engine, transfer, std::move(step));
  }

  void start(Engine& /*engine*/, TransferId transfer, const sim::Submit& /*request*/,
             BeginWait wait) {
    open_waits_.add(transfer, std::move(wait));
  }

  // Null, with a finding, if one of its communicators has been destroyed.
  Active* activate(Engine& engine, TransferId transfer, const sim::Submit& request,
                   std::size_t calls) {
    Active& active = active_[transfer.context].add(transfer.ticket);
    active.calls_left = calls;
    for (const sim::LaneId lane : request.lanes) {
      const Endpoint* const endpoint = endpoints_.find(transfer.context, lane);
      if (endpoint == nullptr) {
        deactivate(transfer);
        engine.report(use_after_destroy(engine, transfer.context, request.site));
        return nullptr;
      }
      active.endpoints.push_back(*endpoint);
    }
    return &active;
  }

  void deactivate(TransferId transfer) {
    Active& done = active_[transfer.context].remove(transfer.ticket);
    done.endpoints.clear();
    done.decoded = std::vector<Call>();
  }

  void post_all(Engine& engine, TransferId transfer, std::span<const Call> calls) {
    for (const Call& call : calls) {
      const Endpoint& endpoint = endpoints_[transfer.context].at(call.communicator);
      if (auto finding = check_buffers(engine, *endpoint.clique, endpoint.rank, call)) {
        return engine.report(*finding);
      }
      if (engine.aborted() || missed_.stops_at(engine, endpoint, call)) return;
      post(engine, endpoint, {.transfer = transfer, .call = &call, .group = calls});
    }
  }

  // Returns the places of the members that are present.
  std::vector<Place> found(Engine& engine, Clique clique) {
    choose_models(clique);
    const bool lists_group = clique.absent != 0 && clique.group.empty();
    clique.id = ++cliques_;
    tally_.add_communicator(clique.profile);
    std::set<int> nodes;
    for (const Member& member : clique.members) {
      if (lists_group) clique.group.push_back(member.job_rank);
      nodes.insert(member.node);
      clique.planner.add_member(member.node, member.job_rank);
      if (member.device >= 0)
        engine.claim_device(member.context, member.job_rank, member.node, member.device);
    }
    clique.nodes = static_cast<int>(nodes.size());
    const auto shared = std::make_shared<Clique>(std::move(clique));
    std::vector<Place> places;
    for (int rank = 0; rank < shared->size(); ++rank) {
      const Member& member = shared->members[rank];
      if (member.is_absent) continue;
      endpoints_[member.context][member.lane] = {shared, rank};
      places.push_back({rank, shared->size(), shared->nodes});
    }
    return places;
  }

  void post(Engine& engine, const Endpoint& endpoint, Posted posted) {
    Member& member = endpoint.member();
    const int peer = posted.call->peer;
    if (is_p2p(posted.call->op) && endpoint.clique->members[peer].is_absent) {
      give_stand_ins(party_of(engine, member, posted));
      announce_answer(engine, endpoint, posted);
      complete(engine, posted.transfer);
    } else if (posted.call->op == Op::send) {
      queue_for(member.sends, peer).push(posted);
      match_pair(engine, *endpoint.clique, endpoint.rank, peer);
    } else if (posted.call->op == Op::recv) {
      queue_for(member.receives, peer).push(posted);
      match_pair(engine, *endpoint.clique, peer, endpoint.rank);
    } else {
      if (member.collectives.empty()) ++endpoint.clique->arrived;
      member.collectives.push(posted);
      if (endpoint.clique->arrived == endpoint.clique->present())
        match_collective(engine, *endpoint.clique);
    }
    if (endpoint.clique->has_failed_member) mark_broken(engine, *endpoint.clique, member);
  }

  static void mark_broken(Engine& engine, const Clique& clique, const Member& member) {
    if (!member.collectives.empty()) engine.mark_broken(member.collectives.front().transfer);
    for (const auto* queues : {&member.sends, &member.receives}) {
      for (const auto& [peer, queue] : *queues) {
        if (member.failed || clique.members[peer].failed)
          engine.mark_broken(queue.front().transfer);
      }
    }
  }

  void match_pair(Engine& engine, Clique& clique, int from, int to) {
    Member& sender = clique.members[from];
    Member& receiver = clique.members[to];
    if (sender.failed || receiver.failed) return;
    if (!sender.sends.contains(to) || !receiver.receives.contains(from)) return;
    const Posted send = take(sender.sends, to);
    const Posted receive = take(receiver.receives, from);
    if (!may_pair(engine, clique, from, *send.call, to, *receive.call)) return;
    const Party source = party_of(engine, sender, send);
    copy_pair(mover_for(source), source, party_of(engine, receiver, receive));
    announce_pair(engine, clique, from, send, to, receive);
    complete(engine, send.transfer);
    complete(engine, receive.transfer);
  }

  static Party party_of(const Engine& engine, const Member& member, const Posted& posted) {
    return {engine.memory_of(member.context), posted.call};
  }

  DataMover& mover_for(const Party& party) {
    if (!mover_) mover_ = DataMover::make(party.memory);
    return *mover_;
  }

  static sim::Fifo<Posted>& queue_for(PeerQueues& queues, int peer) {
    sim::Fifo<Posted>* const queue = queues.find(peer);
    return queue != nullptr ? *queue : queues.add(peer);
  }

  static Posted take(PeerQueues& queues, int peer) {
    sim::Fifo<Posted>& queue = *queues.find(peer);
    const Posted oldest = queue.front();
    queue.pop();
    if (queue.empty()) queues.remove(peer);
    return oldest;
  }

  void match_collective(Engine& engine, Clique& clique) {
    const auto splits = [](const Member& m) {
      return m.is_absent || m.collectives.front().call->op == Op::split;
    };
    if ((clique.revoked || clique.has_failed_member) &&
        !std::ranges::all_of(clique.members, splits))
      return;
    if (auto finding = check_collective(engine, clique)) return engine.report(*finding);
    std::vector<Party>& parties = parties_;
    parties.clear();
    for (const Member& member : clique.members) {
      const Member& model = clique.members[member.model];
      parties.push_back(party_of(engine, model, model.collectives.front()));
      parties.back().is_absent = member.is_absent;
    }
    std::vector<sim::Bytes> results;
    std::vector<int> overflowed;
    if (parties.front().call->op == Op::split) {
      results = split(engine, clique);
    } else if (!std::ranges::all_of(parties,
                                    [](const Party& one) { return one.call->has_values; })) {
      std::ranges::for_each(parties, &give_stand_ins);
    } else if (reduces(parties.front().call->op)) {
      const Posted& first = clique.members[clique.first_present()].collectives.front();
      const PlannedCall& planned = clique.planner.plan_for(*first.call, first.group, clique.profile,
                                                           clique.collectives_done);
      tally_.add(clique.profile, *first.call, clique.size(), planned);
      overflowed = mover_for(parties.front()).reduce(parties, planned.plan);
    } else {
      copy_collective(mover_for(parties.front()), parties);
    }
    if (engine.controls().dry_run) overflowed.clear();  // it may come from stand-ins
    announce_collective(engine, clique, overflowed);
    ++clique.collectives_done;
    for (int rank = 0; rank < clique.size(); ++rank) {
      sim::Fifo<Posted>& queue = clique.members[rank].collectives;
      if (queue.empty()) continue;
      complete(engine, queue.front().transfer,
               results.empty() ? sim::Bytes() : std::move(results[rank]));
      queue.pop();
      if (queue.empty()) --clique.arrived;
    }
  }

  // Founds the children, and returns each member's Place.
  std::vector<sim::Bytes> split(Engine& engine, const Clique& parent) {
    std::vector<sim::Bytes> places(parent.size());
    for (Child& child : children_of(parent)) {
      for (const Place& place : found(engine, std::move(child.clique))) {
        places[child.parent_ranks[place.rank]] = sim::wire::encode(place);
      }
    }
    return places;
  }

  void complete(Engine& engine, TransferId transfer, sim::Bytes result = {}) {
    engine.count_checked_call(transfer.context);
    if (--active_[transfer.context].find(transfer.ticket)->calls_left != 0) return;
    deactivate(transfer);
    engine.finish(transfer, std::move(result));
  }

  static void explain(const Endpoint& endpoint, std::vector<sim::StuckCall>& calls) {
    const Clique& clique = *endpoint.clique;
    const auto add = [&](const Posted& posted) -> std::vector<sim::Need>& {
      calls.push_back({describe(clique, *posted.call) + clique.where(),
                       posted.call->site,
                       {},
                       endpoint.member().job_rank});
      return calls.back().needs;
    };
    const auto need = [](const Member& other) {
      return sim::Need{other.job_rank, other.context, other.lane};
    };
    const Member& member = endpoint.member();
    if (!member.collectives.empty()) {
      std::vector<sim::Need>& needs = add(member.collectives.front());
      for (const Member& other : clique.members) {
        if (other.is_absent) continue;
        if (other.collectives.empty()) {
          needs.push_back(need(other));
        } else if ((clique.revoked || other.failed) &&
                   other.collectives.front().call->op != Op::split) {
          needs.push_back({other.job_rank, other.context});  // only its host can revoke that call
        }
      }
    }
    for (const auto* queues : {&member.sends, &member.receives}) {
      for (const auto& [peer, queue] : *queues) {
        const Member& other = clique.members[peer];
        add(queue.front()).push_back(member.failed ? need(member) : need(other));
      }
    }
  }

  std::unique_ptr<DataMover> mover_;
  Rendezvous rendezvous_;
  Connector connector_;
  Departures departures_;
  GlooMatcher gloo_;
  OpenWaits open_waits_;
  OrderTally tally_;
  MissedRanks missed_;
  sim::ByContext<sim::LaneId, Endpoint> endpoints_;
  sim::PerContext<sim::RecyclingMap<sim::Ticket, Active>> active_;
  std::vector<Party> parties_;  // kept for its buffer
  std::uint64_t cliques_ = 0;
};

}  // namespace

std::unique_ptr<sim::Fabric> make_network() { return std::make_unique<Network>(); }

}  // namespace manyrank::fakecomm
