#include "rank/stream_captures.h"

#include <algorithm>
#include <atomic>

namespace manyrank::sim {
namespace {

using Cause = CaptureError::Cause;

constexpr int kDeviceOfRecords = -1;

}  // namespace

void StreamCaptures::begin(Stream stream) {
  static std::atomic<std::uint64_t> last_id = 0;
  if (stream.index == 0) {
    throw CaptureError(Cause::unsupported, "the default stream cannot capture a graph");
  }
  if (takes(stream)) throw CaptureError(Cause::illegal_state, "this stream captures already");
  const auto capture = std::make_shared<Capture>();
  capture->id = ++last_id;
  capture->graph->origin_ = stream;
  members_[stream] = capture;
}

StreamCaptures::Ended StreamCaptures::end(Stream stream) {
  if (!takes(stream)) throw CaptureError(Cause::illegal_state, "this stream does not capture");
  const std::shared_ptr<Capture> capture = members_.at(stream);
  if (stream != capture->graph->origin_) {
    fail(*capture, Cause::unmatched, "this stream has only joined the capture");
  }
  std::erase_if(members_, [&](const auto& member) { return member.second == capture; });
  std::erase_if(records_, [&](const auto& record) { return record.second.capture == capture; });

  Ended ended{capture->graph};
  const Event& last = capture->tails[stream];
  const auto is_joined = [&](const auto& tail) {
    return last.last_of(tail.first).step >= tail.second.last_of(tail.first).step;
  };
  if (!capture->first_error.empty()) {
    ended.error.emplace(Cause::invalidated, capture->first_error);
  } else if (!std::ranges::all_of(capture->tails, is_joined)) {
    ended.error.emplace(Cause::unjoined,
                        "before the capture ends, its stream must wait for all work on other "
                        "streams, and for all asynchronous collectives");
  }
  return ended;
}

CaptureInfo StreamCaptures::info(Stream stream) const {
  const auto found = members_.find(stream);
  if (found == members_.end()) return {};
  return {found->second->id, !found->second->first_error.empty()};
}

bool StreamCaptures::takes(const Transfer& transfer) const {
  return !members_.empty() &&
         std::ranges::any_of(transfer.streams, [&](Stream stream) { return takes(stream); });
}

bool is_captured(const Event& event) {
  return !event.entries().empty() && event.entries().front().stream.device == kDeviceOfRecords;
}

void StreamCaptures::add(Stream stream, GraphOp& op) {
  if (!takes(stream)) throw CaptureError(Cause::illegal_state, "this stream does not capture");
  Capture& capture = *members_.at(stream);
  require_valid(capture);
  note_blocks(*capture.graph, op.accesses, op.what, op.site);
  capture.tails[stream].include(stream, {}, Step{++capture.last_step});
  capture.graph->nodes_.emplace_back(Graph::Op{stream, op.what, std::move(op.run)});
}

Event StreamCaptures::add(const Transfer& transfer) {
  const Stream member =
      *std::ranges::find_if(transfer.streams, [&](Stream stream) { return takes(stream); });
  Capture& capture = *members_.at(member);
  require_valid(capture);
  Event point;
  for (const Stream stream : transfer.streams) {
    if (info(stream).id != capture.id) {
      fail(capture, Cause::isolation, "all streams of a group of calls must be in one capture");
    }
    point.include(capture.tails[stream]);
  }
  const Step step{++capture.last_step};
  for (const Stream stream : transfer.streams) point.include(stream, {}, step);
  for (const Stream stream : transfer.streams) capture.tails[stream] = point;
  note_blocks(*capture.graph, transfer.accesses,
              transfer.parts.empty() ? "transfer" : transfer.parts.front().what, transfer.site);
  capture.graph->nodes_.emplace_back(transfer);
  return record(member);
}

Event StreamCaptures::record(Stream stream) {
  const std::shared_ptr<Capture>& capture = members_.at(stream);
  capture->graph->nodes_.emplace_back(Graph::Record{stream});
  records_[++last_record_] = {capture, capture->records++, capture->tails[stream]};
  Event event;
  event.include({kDeviceOfRecords, last_record_}, {});
  return event;
}

// An event of a capture that has ended orders nothing.
void StreamCaptures::wait(Stream stream, const Event& event) {
  const auto names_record = [](const Event::Entry& entry) {
    return entry.stream.device == kDeviceOfRecords;
  };
  if (takes(stream) &&
      (event.is_recorded() || !std::ranges::all_of(event.entries(), names_record))) {
    fail(*members_.at(stream), Cause::isolation,
         "a capturing stream waits for a stream or an event that is not part of the capture");
  }
  for (const Event::Entry& entry : event.entries()) {
    if (!names_record(entry)) continue;
    const auto found = records_.find(entry.stream.index);
    if (found != records_.end()) join(stream, found->second);
  }
}

void StreamCaptures::join(Stream stream, const Record& record) {
  Capture& capture = *record.capture;
  if (stream.index == 0) {
    fail(capture, Cause::implicit, "the default stream waits for captured work");
  }
  Capture& own = *members_.try_emplace(stream, record.capture).first->second;
  if (&own != &capture) {
    const char* const detail = "a capturing stream waits for another capture";
    invalidate(capture, detail);
    fail(own, Cause::merge, detail);
  }
  capture.tails[stream].include(record.point);
  capture.graph->nodes_.emplace_back(Graph::Wait{stream, record.number});
}

void StreamCaptures::refuse(Stream stream, std::string_view why) {
  if (takes(stream)) fail(*members_.at(stream), Cause::unsupported, std::string(why));
}

void StreamCaptures::refuse_host_wait(const Event& event) {
  if (!takes(event)) return;
  const char* const detail = "the CPU cannot wait for captured work, or ask whether it is done";
  const auto found = records_.find(event.entries().front().stream.index);
  if (found == records_.end()) throw CaptureError(Cause::captured_event, detail);
  fail(*found->second.capture, Cause::captured_event, detail);
}

void StreamCaptures::refuse_device_sync(int device) {
  const char* const detail = "the CPU waits for a device that captures a graph";
  bool captures = false;
  for (const auto& [stream, capture] : members_) {
    if (stream.device != device) continue;
    invalidate(*capture, detail);
    captures = true;
  }
  if (captures) throw CaptureError(Cause::unsupported, detail);
}

void StreamCaptures::require_valid(const Capture& capture) {
  if (!capture.first_error.empty()) throw CaptureError(Cause::invalidated, capture.first_error);
}

void StreamCaptures::invalidate(Capture& capture, const std::string& detail) {
  if (capture.first_error.empty()) capture.first_error = detail;
}

void StreamCaptures::fail(Capture& capture, Cause cause, const std::string& detail) {
  invalidate(capture, detail);
  throw CaptureError(cause, detail);
}

void StreamCaptures::note_blocks(Graph& graph, std::span<const Access> accesses,
                                 std::string_view what, SiteId site) const {
  for (const Access& access : accesses) {
    const std::uint64_t serial = memory_.serial_of(pointer_at(access.begin));
    if (serial == 0 || graph.blocks_.contains(serial)) continue;
    graph.blocks_[serial] = {access.begin, std::string(what), site};
  }
}

}  // namespace manyrank::sim
