#include "move_data.h"

#include <algorithm>
#include <cstring>

#include "manyrank/fakecomm/network.h"

namespace manyrank::fakecomm {
namespace {

void fill_with_ones(std::span<std::byte> bytes, DataType type) {
  const kernels::ElementBits one = kernels::to_element(type, 1);
  const std::size_t width = size_of(type);
  for (std::size_t at = 0; at < bytes.size(); at += width) std::memcpy(&bytes[at], &one, width);
}

// From a block of one party's input to a block of another's output.
void copy_block(DataMover& mover, const Party& from, int in_block, const Party& to, int out_block) {
  const std::span<std::byte> source = from.input(in_block);
  std::byte* const target = to.output(out_block).data();
  if (!source.empty() && source.data() != target) mover.copy(source, target);
}

// An absent rank is taken to send this one what it gets from it, so that split sizes agree.
void mirror_block(DataMover& mover, const Party& party, int absent) {
  party.input(absent).size() == party.output(absent).size()
      ? copy_block(mover, party, absent, party, absent)
      : fill_with_ones(party.output(absent), party.call->type);
}

class OwnSpace final : public sim::AddressSpace {
 public:
  std::byte* resolve(sim::Address address, std::size_t /*size*/) override {
    return sim::pointer_at(address);
  }
};

}  // namespace

void copy_collective(DataMover& mover, std::span<const Party> parties) {
  const Op op = parties.front().call->op;
  const Party& root = parties[parties.front().call->peer];
  const auto size = static_cast<int>(parties.size());
  const bool undefined =
      std::ranges::any_of(parties, [](const Party& party) { return party.call->undefined; });
  for (int rank = 0; rank < size; ++rank) {
    const Party& party = parties[rank];
    if (op == Op::gather && !root.is_absent) copy_block(mover, party, 0, root, rank);
    if (party.is_absent) continue;
    if (op == Op::broadcast || op == Op::scatter) {
      root.is_absent ? give_stand_ins(party)
                     : copy_block(mover, root, op == Op::scatter ? rank : 0, party, 0);
    }
    for (int from = 0; (op == Op::all_gather || op == Op::all_to_all) && from < size; ++from) {
      if (undefined) {
        mover.poison(party.output(from));
      } else if (op == Op::all_to_all && parties[from].is_absent) {
        mirror_block(mover, party, from);
      } else {
        copy_block(mover, parties[from], op == Op::all_to_all ? rank : 0, party, from);
      }
    }
  }
}

void copy_pair(DataMover& mover, const Party& sender, const Party& receiver) {
  if (!sender.call->has_values || !receiver.call->has_values) return give_stand_ins(receiver);
  copy_block(mover, sender, 0, receiver, 0);
}

void give_stand_ins(const Party& party) {
  const Call& call = *party.call;
  if (party.is_absent || !call.has_values) return;
  for (const Buffer& out : call.out) {
    // It may be the input of a broadcast's root, or of a call in place.
    if (call.in.empty() || call.in.front().address != out.address)
      fill_with_ones(party.bytes(out), call.type);
  }
}

void carry_out(std::span<const Call> calls, const Profile& profile) {
  profile.check();
  profile.check(calls.front());
  OwnSpace memory;
  std::vector<Party> parties;
  std::vector<int> nodes;
  for (const Call& call : calls) {
    parties.push_back({&memory, &call});
    nodes.push_back(static_cast<int>(nodes.size()));
  }
  const std::unique_ptr<DataMover> mover = make_host_mover();
  if (!reduces(calls.front().op)) return copy_collective(*mover, parties);
  mover->reduce(parties, make_plan(profile, calls.front(), nodes));
}

}  // namespace manyrank::fakecomm
