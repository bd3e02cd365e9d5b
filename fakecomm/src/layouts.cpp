#include "layouts.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "manyrank/sim/explanation.h"
#include "mismatch.h"

namespace manyrank::fakecomm {
namespace {

const Layout& layout_of(const std::vector<Layout>& side, int block) {
  static const Layout row_major;
  return side.empty() ? row_major : side[side.size() > 1 ? block : 0];
}

const Layout& p2p_layout(const Call& call) {
  return layout_of(call.op == Op::send ? call.in_layouts : call.out_layouts, 0);
}

bool is_row_major(const Member& member) {
  const Call* const call = member.oldest_collective();
  return call == nullptr || (call->in_layouts.empty() && call->out_layouts.empty());
}

std::string in_words(const Layout& layout) {
  return layout.name.empty() ? "is contiguous" : "has " + layout.name;
}

}  // namespace

bool have_one_layout(const Call& send, const Call& receive) {
  return send.layout == receive.layout && p2p_layout(send).order == p2p_layout(receive).order;
}

std::string p2p_layout_name(const Call& call) {
  return call.layout.empty() && is_p2p(call.op) ? p2p_layout(call).name : call.layout;
}

std::optional<sim::Finding> check_layouts(const sim::Engine& engine, const Clique& clique) {
  if (std::ranges::all_of(clique.members, is_row_major)) return std::nullopt;
  const int size = clique.size();
  std::set<std::pair<int, std::string>> rows;
  for (int from = 0; from < size; ++from) {
    const Call* const source = clique.members[from].oldest_collective();
    if (source == nullptr || source->in.empty()) continue;
    for (int to = 0; to < size; ++to) {
      const Call* const target = clique.members[to].oldest_collective();
      if (target == nullptr || target->out.empty()) continue;
      if (source->op == Op::all_to_all && source->block(source->in, to).count == 0) continue;
      const Layout& in = layout_of(source->in_layouts, to);
      const Layout& out = layout_of(target->out_layouts, from);
      if (in.order == out.order) continue;
      rows.emplace(from, "an input " + in_words(in));
      rows.emplace(to, "an output " + in_words(out));
    }
  }
  if (rows.empty()) return std::nullopt;

  sim::Explanation explanation;
  for (const auto& [rank, what] : rows) {
    const Member& member = clique.members[rank];
    const Call& call = *member.oldest_collective();
    explanation.add(member.job_rank, engine.site(member.context, call.site),
                    fmt::format("{}: {}", describe(clique, call), what));
  }
  return explanation.finish(
      sim::FindingKind::collective_mismatch,
      fmt::format("the tensors of collective {}{} differ in memory layout",
                  clique.collectives_done + 1, clique.where()),
      "NCCL moves raw memory, so the values would be scrambled: make the inputs and outputs "
      "contiguous on all ranks.");
}

}  // namespace manyrank::fakecomm
