#include "report/timeline.h"

#include <algorithm>
#include <deque>

#include "engine/job_state.h"

namespace manyrank::sim {

void Timeline::add(ContextId context, AddSpans request) {
  for (Span& span : request.spans) {
    if (is_cut_short()) return;
    ++count_;
    Track& track = tracks_[context];
    track.node = request.node;
    if (span.ticket != Ticket{}) transfers_[{context, span.ticket}] = track.spans.size();
    track.spans.push_back({std::move(span)});
  }
}

void Timeline::add(const std::shared_ptr<const Match>& match) {
  for (const Match::Flow& flow : match->flows) traffic_[{flow.from, flow.to}] += flow.bytes;
  for (std::size_t index = 0; index < match->parties.size(); ++index) {
    const auto found = transfers_.find(match->parties[index].transfer);
    if (found == transfers_.end()) continue;
    tracks_.at(found->first.context).spans[found->second].roles.push_back({match, index});
  }
}

class Timeline::Layout {
 public:
  Layout(const Timeline& timeline, const JobState& job)
      : tracks(timeline.tracks_), timeline_(timeline), job_(job) {
    std::map<std::pair<ContextId, Stream>, std::deque<Placed*>> queues;
    for (auto& [context, track] : tracks) {
      for (Placed& placed : track.spans) queues[{context, placed.span.stream}].push_back(&placed);
    }
    std::map<std::pair<ContextId, Stream>, double> free_from;
    while (std::exchange(changed_, false)) {
      for (auto& [key, queue] : queues) {
        for (; !queue.empty() && place(key.first, *queue.front(), free_from[key]);
             queue.pop_front()) {
          free_from[key] = queue.front()->end;
        }
      }
    }
  }

  Tracks tracks;

 private:
  bool place(ContextId context, Placed& placed, double stream_is_free) {
    if (placed.ready == kNever) {
      placed.ready = ready_time(tracks.at(context), placed.span, stream_is_free);
      if (placed.ready == kNever) return false;
      changed_ = true;
    }
    if (job_.transfers.of(context).contains(placed.span.ticket)) return false;
    double start = placed.roles.empty() ? placed.ready : 0;
    double end = placed.ready + placed.span.seconds;
    for (const Role& role : placed.roles) {
      const double begins = start_of(*role.match);
      if (begins == kNever) return false;
      start = std::max(start, begins);
      end = std::max(end, begins + role.match->seconds);
    }
    placed.start = start;
    placed.end = end;
    return changed_ = true;
  }

  static double ready_time(const Track& track, const Span& span, double ready) {
    for (const Event::Entry& entry : span.after) {
      const auto before = std::ranges::lower_bound(track.spans, entry.step, {},
                                                   [](const Placed& one) { return one.span.step; });
      if (before == track.spans.end() || &before->span == &span) continue;
      if (before->end == kNever) return kNever;
      ready = std::max(ready, before->end);
    }
    return ready;
  }

  // Goes on with the party at which it last stopped.
  double start_of(const Match& match) {
    auto& [parties_ready, start] = starts_[&match];
    for (; parties_ready < match.parties.size(); ++parties_ready) {
      const auto found = timeline_.transfers_.find(match.parties[parties_ready].transfer);
      if (found == timeline_.transfers_.end()) continue;
      const double ready = tracks.at(found->first.context).spans[found->second].ready;
      if (ready == kNever) return kNever;
      start = std::max(start, ready);
    }
    return start;
  }

  const Timeline& timeline_;
  const JobState& job_;
  std::map<const Match*, std::pair<std::size_t, double>> starts_;
  bool changed_ = true;
};

Timeline::Tracks Timeline::lay_out(const JobState& job) const { return Layout(*this, job).tracks; }

}  // namespace manyrank::sim
