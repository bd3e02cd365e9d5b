#include "manyrank/sim/graph.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "rank/race_findings.h"

namespace manyrank::sim {
namespace {

// In the order of CaptureError::Cause.
constexpr std::array kCudaTexts{
    "the operation cannot be performed in the present state",
    "operation not permitted when stream is capturing",
    "operation failed due to a previous error during capture",
    "operation would result in a merge of separate capture sequences",
    "capture was not ended in the same stream as it began",
    "capturing stream has unjoined work",
    "dependency created on uncaptured work in another stream",
    "operation would make the legacy stream depend on a capturing blocking stream",
    "operation not permitted on an event last recorded in a capturing stream"};

}  // namespace

CaptureError::CaptureError(Cause cause, const std::string& detail)
    : runtime_error(fmt::format("CUDA error: {}: {}",
                                kCudaTexts.at(static_cast<std::size_t>(cause)), detail)),
      cause(cause) {}

void Graph::launch(Context& context, Stream stream) {
  context.refuse_if_capturing(stream, "a graph cannot be launched into a capture");
  report_freed_memory(context);
  const auto mapped = [&](Stream captured) {
    return captured == origin_ ? stream : branches_.at(captured);
  };
  {
    const std::lock_guard lock(mutex_);
    context.wait(stream, last_launch_);
  }
  std::vector<Event> records;
  for (const auto& node : nodes_) {
    if (const auto* const op = std::get_if<Op>(&node)) {
      op->run(mapped(op->stream));
    } else if (const auto* const record = std::get_if<Record>(&node)) {
      records.push_back(context.record(mapped(record->stream)));
    } else if (const auto* const wait = std::get_if<Wait>(&node)) {
      context.wait(mapped(wait->stream), records.at(wait->record));
    } else {
      Transfer transfer = std::get<Transfer>(node);
      std::ranges::transform(transfer.streams, transfer.streams.begin(), mapped);
      context.submit_swapping(transfer);
    }
  }
  const std::lock_guard lock(mutex_);
  last_launch_ = context.record(stream);
}

std::size_t Graph::size() const {
  return std::ranges::count_if(nodes_, [](const auto& node) {
    return std::holds_alternative<Op>(node) || std::holds_alternative<Transfer>(node);
  });
}

void Graph::report_freed_memory(Context& context) const {
  const auto freed = context.with_memory([&](const DeviceMemory& memory) {
    return std::ranges::find_if(blocks_, [&](const auto& block) {
      return memory.serial_of(pointer_at(block.second.address)) != block.first;
    });
  });
  if (freed == blocks_.end()) return;
  context.flag(freed_before_launch(freed->second.what, freed->second.site, context.op_site()));
}

}  // namespace manyrank::sim
