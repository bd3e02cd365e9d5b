#include "distributed/dry_calls.h"

#include <algorithm>
#include <map>

#include "device/cuda_graph.h"
#include "device/dry/contents.h"

namespace manyrank::pytorch::dry {
namespace {

// The blocks of one call, by address.
struct CallBlocks {
  struct Side {
    Block block;
    std::size_t bytes = 0;  // that the call uses
  };
  std::map<const void*, Side> in;
  std::map<const void*, Side> out;
  bool has_values = true;
  bool receives_floats = false;  // from another stage, which may not have computed them

  // What a peer sends is taken to be like what this rank does.
  void update() const {
    bool is_real = !receives_floats;
    Contents stand_in;
    for (const auto& [data, side] : in) {
      const Contents own = side.block.contents();
      stand_in = {false, own.is_real() ? Origin::stand_in : own.origin, own.value};
      is_real &= own.is_real();
      if (has_values) side.block.store();
    }
    for (const auto& [data, side] : out) {
      const Block& block = side.block;
      const bool is_replaced = side.bytes >= block.size();
      if (!has_values && (is_replaced || !block.can_store())) {
        block.set(stand_in);
        continue;
      }
      block.store();
      const bool stays_real = has_values && is_real && (is_replaced || block.contents().is_real());
      block.set({true, stays_real ? Origin::real : Origin::stand_in, stand_in.value});
    }
  }
};

}  // namespace

void prepare_calls(std::vector<fakecomm::Call>& calls,
                   std::initializer_list<at::TensorList> tensors, sim::Stream stream) {
  std::map<sim::Address, Block> blocks;
  for (const at::TensorList list : tensors) {
    for (const at::Tensor& tensor : list) {
      if (!tensor.defined() || tensor.numel() == 0) continue;
      const Block block(tensor);
      blocks.emplace(sim::address_of(block.data()), block);
    }
  }
  const bool is_captured = CudaGraph::capturing(stream) != nullptr;
  for (fakecomm::Call& call : calls) {
    CallBlocks own{.receives_floats = call.op == fakecomm::Op::recv && is_floating(call.type)};
    const auto add = [&](auto& side, sim::Address address, std::uint64_t count) {
      if (count == 0) return;
      const Block& block = std::prev(blocks.upper_bound(address))->second;
      side.try_emplace(block.data(), CallBlocks::Side{block}).first->second.bytes +=
          count * size_of(call.type);
      own.has_values &= is_captured ? block.is_small() : block.can_store();
    };
    for (const fakecomm::Buffer& buffer : call.in) add(own.in, buffer.address, buffer.count);
    for (const fakecomm::Buffer& buffer : call.out) add(own.out, buffer.address, buffer.count);
    if (call.scale_at != sim::Address{}) add(own.in, call.scale_at, 1);
    call.has_values = own.has_values;
    is_captured ? capture_work(stream, "transfer", {}, [own] { own.update(); }) : own.update();
  }
}

}  // namespace manyrank::pytorch::dry
