#include "manyrank/sim/graph.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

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
  // The work stays on the device of its capture, even if the launch's stream is another's.
  const Stream first = stream.device == origin_.device ? stream : stand_in_for(context, origin_);
  const auto mapped = [&](Stream captured) {
    return captured == origin_ ? first : stand_in_for(context, captured);
  };
  {
    const std::lock_guard lock(mutex_);
    context.wait(stream, last_launch_);
  }
  if (first != stream) context.wait(first, context.record(stream));
  std::vector<Event> records;
  bool has_submitted = false;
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
      transfer.continues_launch = std::exchange(has_submitted, true);
      context.submit_swapping(transfer);
    }
  }
  if (first != stream) context.wait(stream, context.record(first));
  const std::lock_guard lock(mutex_);
  last_launch_ = context.record(stream);
}

void Graph::copy_work_of(const Graph& other) {
  origin_ = other.origin_;
  nodes_ = other.nodes_;
  blocks_ = other.blocks_;
}

std::size_t Graph::size() const {
  return std::ranges::count_if(nodes_, [](const auto& node) {
    return std::holds_alternative<Op>(node) || std::holds_alternative<Transfer>(node);
  });
}

bool Graph::has_transfers() const {
  return std::ranges::any_of(
      nodes_, [](const auto& node) { return std::holds_alternative<Transfer>(node); });
}

std::vector<Graph::Outline> Graph::outline() const {
  std::vector<Outline> work;
  std::map<Stream, std::set<std::size_t>> ends;  // what a stream's next work waits for
  std::vector<std::set<std::size_t>> records;
  const auto add = [&](std::string what, std::span<const Stream> streams) {
    Outline next{std::move(what)};
    for (const Stream stream : streams) {
      next.after.merge(ends[stream]);
      ends[stream] = {work.size()};
    }
    work.push_back(std::move(next));
  };
  for (const auto& node : nodes_) {
    if (const auto* const op = std::get_if<Op>(&node)) {
      add(op->what, {&op->stream, 1});
    } else if (const auto* const record = std::get_if<Record>(&node)) {
      records.push_back(ends[record->stream]);
    } else if (const auto* const wait = std::get_if<Wait>(&node)) {
      ends[wait->stream].merge(std::set(records.at(wait->record)));
    } else {
      add("transfer", std::get<Transfer>(node).streams);
    }
  }
  return work;
}

Stream Graph::stand_in_for(Context& context, Stream captured) {
  const std::lock_guard lock(mutex_);
  const auto [entry, is_new] = stand_ins_.try_emplace(captured);
  if (is_new) entry->second = context.new_stream(captured.device);
  return entry->second;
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
