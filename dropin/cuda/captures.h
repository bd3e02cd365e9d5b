#pragma once

// What the runtime's other functions need of stream capture. The context has CUDA's rules for
// streams and events, and captures.cpp adds those for threads.

#include <span>
#include <string_view>

#include "api.h"
#include "manyrank/sim/graph.h"

namespace manyrank::cuda {

// For the calls that CUDA names "potentially unsafe". If a capture's mode forbids them to the
// calling thread, this invalidates that capture and throws.
void refuse_unsafe_call(Session& session, std::string_view what);

// Does nothing if the stream does not capture.
void invalidate_capture(Session& session, sim::Stream stream, std::string_view why);
// Ends the capture that this stream has begun, if any, and drops its graph.
void abandon_capture(Session& session, sim::Stream stream);

// Announces an op and runs it: now, or at each launch if the stream captures.
template <typename Run>
void run_or_capture(Session& session, sim::Stream stream, const char* what,
                    std::span<const sim::Access> accesses, const Run& run) {
  sim::Context& context = session.context();
  if (!context.capture_info(stream)) {
    context.access(stream, what, accesses);
    return run();
  }
  sim::GraphOp op{what, session.site(), {accesses.begin(), accesses.end()}};
  op.run = [&context, what, site = op.site, kept = op.accesses, run](sim::Stream on) {
    context.access(on, what, site, kept);
    run();
  };
  context.capture(stream, std::move(op));
}

}  // namespace manyrank::cuda
