#pragma once

#include <span>

#include "manyrank/fakecomm/call.h"
#include "manyrank/sim/engine.h"

namespace manyrank::fakecomm {

// A call, and the memory that its buffers are in.
struct Party {
  sim::AddressSpace* memory = nullptr;
  const Call* call = nullptr;
  bool is_absent = false;  // the call is then its model's, and it gets no output

  [[nodiscard]] std::span<std::byte> input(int block) const {
    return bytes(call->block(call->in, block));
  }
  [[nodiscard]] std::span<std::byte> output(int block) const {
    return bytes(call->block(call->out, block));
  }
  // Null unless the scale of a premul_sum is in device memory.
  [[nodiscard]] const std::byte* scale_at() const {
    if (call->scale_at == sim::Address{}) return nullptr;
    return memory->resolve(call->scale_at, size_of(call->type));
  }
  [[nodiscard]] std::span<std::byte> bytes(const Buffer& buffer) const {
    if (buffer.count == 0) return {};
    const std::size_t size = buffer.count * size_of(call->type);
    return {memory->resolve(buffer.address, size), size};
  }
};

}  // namespace manyrank::fakecomm
