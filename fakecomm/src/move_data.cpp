#include "move_data.h"

#include <algorithm>
#include <cstring>

#include "manyrank/fakecomm/network.h"
#include "reductions.h"

namespace manyrank::fakecomm {
namespace {

// From a block of one party's input to a block of another's output.
void copy_block(const Party& from, int in_block, const Party& to, int out_block) {
  const std::span<std::byte> source = from.input(in_block);
  std::byte* const target = to.output(out_block).data();
  if (source.empty() || source.data() == target) return;
  if (sim::CardShare* const share = from.memory->card()) {
    share->card.copy(share->queue, target, source.data(), source.size());
  } else {
    std::memmove(target, source.data(), source.size());
  }
}

void poison_output(const Party& party, int block) {
  const std::span<std::byte> bytes = party.output(block);
  if (sim::CardShare* const share = party.memory->card()) {
    share->card.fill(share->queue, bytes.data(), 0xFF, bytes.size());
  } else {
    std::ranges::fill(bytes, std::byte{0xFF});
  }
}

std::vector<int> reduce_all(std::span<const Party> parties, const Profile& profile,
                            std::uint64_t sequence) {
  std::vector<int> nodes(parties.size());
  std::ranges::transform(parties, nodes.begin(), &Party::node);
  const Plan plan = make_plan(profile, *parties.front().call, nodes, sequence);
  sim::CardShare* const share = parties.front().memory->card();
  if (share == nullptr) return reduce_on_host(parties, plan);
  reduce_on_card(*share, parties, plan);
  return {};
}

class OwnSpace final : public sim::AddressSpace {
 public:
  std::byte* resolve(sim::Address address, std::size_t /*size*/) override {
    return sim::pointer_at(address);
  }
};

}  // namespace

std::vector<int> move_collective(std::span<const Party> parties, const Profile& profile,
                                 std::uint64_t sequence) {
  const Op op = parties.front().call->op;
  if (reduces(op)) return reduce_all(parties, profile, sequence);
  const Party& root = parties[parties.front().call->peer];
  const auto size = static_cast<int>(parties.size());
  const bool undefined =
      std::ranges::any_of(parties, [](const Party& party) { return party.call->undefined; });
  for (int rank = 0; rank < size; ++rank) {
    const Party& party = parties[rank];
    if (op == Op::broadcast) copy_block(root, 0, party, 0);
    if (op == Op::gather) copy_block(party, 0, root, rank);
    if (op == Op::scatter) copy_block(root, rank, party, 0);
    for (int from = 0; (op == Op::all_gather || op == Op::all_to_all) && from < size; ++from) {
      undefined ? poison_output(party, from)
                : copy_block(parties[from], op == Op::all_to_all ? rank : 0, party, from);
    }
  }
  return {};
}

void move_pair(Party sender, Party receiver) { copy_block(sender, 0, receiver, 0); }

void carry_out(std::span<const Call> calls, const Profile& profile) {
  profile.check();
  profile.check(calls.front());
  OwnSpace memory;
  std::vector<Party> parties;
  for (const Call& call : calls)
    parties.push_back({&memory, &call, static_cast<int>(parties.size())});
  move_collective(parties, profile, 0);
}

}  // namespace manyrank::fakecomm
