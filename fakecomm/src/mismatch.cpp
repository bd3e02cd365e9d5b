#include "mismatch.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "layouts.h"
#include "manyrank/sim/explanation.h"

namespace manyrank::fakecomm {
namespace {

using sim::FindingKind;

// What the members of a collective must agree on. Parts that the op lacks are zero.
struct Signature {
  Op op;
  DataType type{};
  std::uint64_t count = 0;
  ReduceOp reduce_op{};
  int root = 0;

  explicit Signature(const Call& call) : op(call.op) {
    if (op == Op::barrier || op == Op::split) return;
    type = call.type;
    if (op != Op::all_to_all) count = call.count;
    if (reduces(op)) reduce_op = call.reduce_op;
    if (has_root(op)) root = call.peer;
  }
  auto operator<=>(const Signature&) const = default;
};

struct Difference {
  std::string_view what;
  std::string_view advice;
};

Difference first_difference(const Signature& a, const Signature& b) {
  if (a.op != b.op) {
    return {"operation",
            "Make all ranks call the same collectives in the same order: look for a branch on the "
            "rank."};
  }
  if (a.type != b.type) return {"type", "Pass tensors of one type on all ranks."};
  if (a.count != b.count) return {"count", "Pass the same number of elements on all ranks."};
  if (a.reduce_op != b.reduce_op) return {"reduce op", "Pass the same reduce op on all ranks."};
  return {"root", "Name the same root on all ranks."};
}

bool serve_different_modules(const Clique& clique) {
  std::set<std::string_view> owners;
  for (const Member& member : clique.members) {
    if (const Call* const call = member.oldest_collective()) owners.insert(call->owner);
  }
  const auto is_fsdp = [](std::string_view owner) { return owner.starts_with("FSDP"); };
  return owners.size() > 1 && std::ranges::all_of(owners, is_fsdp);
}

std::string headline(const Clique& clique, std::string_view what) {
  return fmt::format("the ranks disagree on the {} of collective {}{}", what,
                     clique.collectives_done + 1, clique.where());
}

std::optional<sim::Finding> check_splits(const sim::Engine& engine, const Clique& clique) {
  sim::Explanation explanation;
  bool agree = true;
  for (int from = 0; from < clique.size(); ++from) {
    const Member& sender = clique.members[from];
    const Call* const send = sender.oldest_collective();
    for (int to = 0; send != nullptr && to < clique.size(); ++to) {
      const Member& receiver = clique.members[to];
      const Call* const receive = receiver.oldest_collective();
      if (receive == nullptr) continue;
      const std::uint64_t sent = send->block(send->in, to).count;
      const std::uint64_t expected = receive->block(receive->out, from).count;
      if (sent == expected) continue;
      agree = false;
      explanation.add(sender.job_rank, engine.site(sender.context, send->site),
                      fmt::format("all_to_all sends {} x {} to rank {}", sent, name_of(send->type),
                                  receiver.job_rank));
      explanation.add(receiver.job_rank, engine.site(receiver.context, receive->site),
                      fmt::format("all_to_all expects {} x {} from rank {}", expected,
                                  name_of(receive->type), sender.job_rank));
    }
  }
  if (agree) return std::nullopt;
  return explanation.finish(FindingKind::collective_mismatch, headline(clique, "split sizes"),
                            "Exchange the split sizes first, so that each rank expects what the "
                            "others send.");
}

bool overlap(const Buffer& a, const Buffer& b, std::size_t width) {
  return a.count != 0 && b.count != 0 && a.address < b.address + b.count * width &&
         b.address < a.address + a.count * width;
}

// The only overlap that NCCL allows: the rank's own block of the input is that of the output.
bool overlaps_wrongly(const Call& call, int rank, int size) {
  const std::size_t width = size_of(call.type);
  const Shape shape = shape_of(call, rank, size);
  if (shape.in == 0 || shape.out == 0 || call.undefined) return false;
  if (call.in.size() == 1 && call.out.size() == 1 && !overlap(call.in[0], call.out[0], width)) {
    return false;
  }
  for (int i = 0; i < shape.in; ++i) {
    for (int o = 0; o < shape.out; ++o) {
      const Buffer in = call.block(call.in, i);
      const Buffer out = call.block(call.out, o);
      const bool own = (shape.in == 1 || i == rank) && (shape.out == 1 || o == rank);
      if (overlap(in, out, width) && !(own && in.address == out.address)) return true;
    }
  }
  return false;
}

std::string with_arguments(const Clique& clique, const Call& call) {
  const std::string_view name = call.label.empty() ? name_of(call.op) : call.label;
  if (call.label.ends_with(')')) return call.label;  // it has its own arguments
  if (call.op == Op::barrier || call.op == Op::split) return fmt::format("{}()", name);
  if (call.op == Op::all_to_all) return fmt::format("{}({})", name, name_of(call.type));

  std::string text = fmt::format("{}({} x {}", name, call.count, name_of(call.type));
  if (call.op == Op::reduce_scatter || call.op == Op::all_gather) text += " per rank";
  if (reduces(call.op)) text += fmt::format(", {}", name_of(call.reduce_op));
  if (has_root(call.op) || is_p2p(call.op)) {
    const bool inward = call.op == Op::recv || call.op == Op::broadcast || call.op == Op::scatter;
    text += fmt::format(", {} rank {}", inward ? "from" : "to", clique.members[call.peer].job_rank);
  }
  if (call.tag != 0) text += fmt::format(", tag {}", call.tag);
  if (const std::string layout = p2p_layout_name(call); !layout.empty()) text += ", " + layout;
  return text + ")";
}

}  // namespace

std::string describe(const Clique& clique, const Call& call) {
  std::string text = with_arguments(clique, call);
  if (!call.owner.empty()) text += " for " + call.owner;
  return text;
}

std::optional<sim::Finding> check_collective(const sim::Engine& engine, const Clique& clique) {
  const auto present = std::ranges::find_if(clique.members, &Member::oldest_collective);
  if (present == clique.members.end()) return std::nullopt;
  const Signature first(*present->oldest_collective());
  const auto agrees = [&](const Member& member) {
    return member.collectives.empty() || Signature(*member.oldest_collective()) == first;
  };
  if (std::ranges::all_of(clique.members, agrees)) {
    if (first.op == Op::all_to_all) {
      if (auto finding = check_splits(engine, clique)) return finding;
    }
    return check_layouts(engine, clique);
  }

  std::map<Signature, int> votes;
  for (const Member& member : clique.members) {
    if (const Call* call = member.oldest_collective()) ++votes[Signature(*call)];
  }
  const int most =
      std::ranges::max_element(votes, {}, [](auto& vote) { return vote.second; })->second;
  sim::Explanation explanation;
  for (const Member& member : clique.members) {
    const Call* const call = member.oldest_collective();
    if (call == nullptr) continue;
    explanation.add(member.job_rank, engine.site(member.context, call->site),
                    describe(clique, *call),
                    2 * most > clique.arrived && votes[Signature(*call)] < most);
  }
  Difference difference = first_difference(votes.begin()->first, votes.rbegin()->first);
  if (serve_different_modules(clique)) {
    difference.advice =
        "Run the same modules in the same order on all ranks, with a dummy input if need be.";
  }
  return explanation.finish(FindingKind::collective_mismatch, headline(clique, difference.what),
                            difference.advice);
}

bool may_pair(sim::Engine& engine, const Clique& clique, int sender, const Call& send, int receiver,
              const Call& receive) {
  const auto remark = [&](std::string_view what, const char* advice) {
    sim::Remark made{FindingKind::p2p_mismatch,
                     fmt::format("a send and its receive{} differ in {}", clique.where(), what),
                     {},
                     advice};
    for (const auto& [rank, call] : {std::pair(sender, &send), std::pair(receiver, &receive)}) {
      const Member& member = clique.members[rank];
      made.rows.push_back(
          {member.job_rank, engine.site(member.context, call->site), describe(clique, *call)});
    }
    return made;
  };
  if (send.tag != receive.tag &&
      engine.weigh(remark("tag", "NCCL ignores tags: receive in the order of sending."),
                   sim::Severity::error)) {
    return false;
  }
  if (send.type != receive.type || send.count != receive.count) {
    engine.report(send.type != receive.type
                      ? remark("type", "Receive into a tensor of the type that is sent.")
                      : remark("size", "Receive into a tensor of the size that is sent."));
    return false;
  }
  return have_one_layout(send, receive) ||
         !engine.weigh(
             remark("memory layout", "NCCL sends raw memory: make both tensors contiguous."),
             sim::Severity::error);
}

std::optional<sim::Remark> check_buffers(const sim::Engine& engine, const Clique& clique, int rank,
                                         const Call& call) {
  const Member& member = clique.members[rank];
  const std::size_t width = size_of(call.type);
  const auto is_foreign = [&](const Buffer& buffer) {
    return buffer.count != 0 &&
           engine.resolve(member.context, buffer.address, buffer.count * width) == nullptr;
  };
  Difference problem;
  if (std::ranges::any_of(call.in, is_foreign) || std::ranges::any_of(call.out, is_foreign) ||
      (call.scale_at != sim::Address{} &&
       engine.resolve(member.context, call.scale_at, width) == nullptr)) {
    problem = {"a buffer that is not device memory", "Allocate the buffer on the rank's device."};
  } else if (overlaps_wrongly(call, rank, clique.size())) {
    problem = {"an output that overlaps its input",
               "Use a separate output. In place, only the rank's own block may be shared."};
  } else {
    return std::nullopt;
  }
  return sim::Remark{
      FindingKind::invalid_buffer,
      fmt::format(" passes {}", problem.what),
      {{member.job_rank, engine.site(member.context, call.site), describe(clique, call)}},
      std::string(problem.advice),
      fmt::format(" pass {}", problem.what)};
}

sim::Finding use_after_destroy(const sim::Engine& engine, sim::ContextId context,
                               sim::SiteId site) {
  const int rank = engine.rank_of(context);
  sim::Explanation explanation;
  explanation.add(rank, engine.site(context, site), "calls it here");
  return explanation.finish(FindingKind::rank_failed,
                            fmt::format("rank {} uses a communicator that it has destroyed", rank),
                            "Destroy a communicator after its last call.");
}

}  // namespace manyrank::fakecomm
