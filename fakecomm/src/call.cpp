#include "manyrank/fakecomm/call.h"

#include <array>

namespace manyrank::fakecomm {

std::string_view name_of(Op op) {
  static constexpr std::array<std::string_view, 12> kNames{
      "all_reduce", "reduce",     "reduce_scatter", "broadcast", "all_gather", "gather",
      "scatter",    "all_to_all", "barrier",        "split",     "send",       "recv"};
  return kNames.at(static_cast<std::size_t>(op));
}

Buffer Call::block(const std::vector<Buffer>& side, int rank) const {
  if (side.size() > 1) return side[rank];
  Buffer buffer;
  buffer.address = side.front().address + rank * count * size_of(type);
  buffer.count = count;
  return buffer;
}

Shape shape_of(const Call& call, int rank, int size) {
  const int at_root = rank == call.peer ? 1 : 0;
  switch (call.op) {
    case Op::all_reduce:
      return {1, 1};
    case Op::reduce:
      return {1, at_root};
    case Op::reduce_scatter:
      return {size, 1};
    case Op::broadcast:
      return {at_root, 1};
    case Op::all_gather:
      return {1, size};
    case Op::gather:
      return {1, at_root * size};
    case Op::scatter:
      return {at_root * size, 1};
    case Op::all_to_all:
      return {size, size};
    case Op::send:
      return {1, 0};
    case Op::recv:
      return {0, 1};
    case Op::barrier:
    case Op::split:
      break;
  }
  return {};
}

}  // namespace manyrank::fakecomm
