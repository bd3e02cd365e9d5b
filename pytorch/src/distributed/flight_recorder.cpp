#include "distributed/flight_recorder.h"

#include <c10/util/thread_name.h>

#include <ranges>
#include <torch/csrc/distributed/c10d/Utils.hpp>

#include "device/runtime.h"

namespace manyrank::pytorch {

FlightRecorder::FlightRecorder()
    : capacity_(c10d::getCvarInt({"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"}, 2000)) {}

FlightRecorder& FlightRecorder::of_this_rank() {
  RankGlobals& globals = rank_globals();
  const std::lock_guard lock(globals.mutex);
  if (!globals.flight_recorder) globals.flight_recorder = std::make_shared<FlightRecorder>();
  return *globals.flight_recorder;
}

void FlightRecorder::add(Entry entry) {
  entry.created = std::chrono::system_clock::now();
  entry.thread = std::this_thread::get_id();
  entry.thread_name = c10::getThreadName();
  // This takes the GIL, so it comes before the lock.
  entry.stack = torch::CapturedTraceback::gather(/*python=*/true, /*script=*/false, /*cpp=*/false);
  const std::lock_guard lock(mutex_);
  entry.id = next_entry_++;
  groups_[entry.group->id] = entry.group;
  entries_.push_back(std::move(entry));
  if (std::ssize(entries_) > capacity_) entries_.pop_front();
}

void FlightRecorder::reset() {
  const std::lock_guard lock(mutex_);
  entries_.clear();
  next_entry_ = 0;
}

std::deque<FlightRecorder::Entry> FlightRecorder::entries() {
  const std::lock_guard lock(mutex_);
  return entries_;
}

std::vector<std::shared_ptr<const GroupLabel>> FlightRecorder::groups() {
  const std::lock_guard lock(mutex_);
  const auto labels = std::views::values(groups_);
  return {labels.begin(), labels.end()};
}

}  // namespace manyrank::pytorch
