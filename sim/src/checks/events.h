#pragma once

// What the engine tells its checks, in the order in which it happens. An event's references are
// valid only while it is being delivered.

#include <memory>
#include <span>

#include "manyrank/sim/match.h"
#include "manyrank/sim/request.h"

namespace manyrank::sim::event {

// A context has said which rank of which world it is.
struct Identified {
  ContextId context;
  const Identify& self;
};

struct GroupDeclared {
  ContextId context;
  const DeclareGroup& group;
};

// A context has allocated on a device for the first time.
struct DeviceUsed {
  ContextId context;
  const UseDevice& use;
};

// A context has joined a communicator as `rank`, on that device of that node.
struct DeviceClaimed {
  ContextId context;
  int rank;
  int node;
  int device;
};

// A context has sent a transfer, on a stream or on none.
struct TransferSubmitted {
  ContextId context;
  const Submit& request;
};

// A transfer has been queued on a stream of that device.
struct TransferQueued {
  TransferId transfer;
  int device;
};

// Calls have met and been carried out. Their transfers finish after this.
struct CallsMatched {
  const std::shared_ptr<const Match>& match;
};

// Transfers that are no calls have waited for each other, as when they create a communicator.
struct TransfersMet {
  std::span<const TransferId> transfers;
};

// A context's CPU has waited for these transfers.
struct HostWaited {
  ContextId context;
  std::span<const Ticket> transfers;
};

struct FileUsed {
  ContextId context;
  const UseFile& use;
};

struct TransferFinished {
  TransferId transfer;
};

// A reduction of finite values has given this context a result that is not finite.
struct Overflowed {
  ContextId context;
  const Remark& remark;
};

// A context's loss scaler has looked for values that are not finite.
struct FiniteChecked {
  ContextId context;
};

// What a context has done before it signals on a channel comes before what another does after it
// has awaited that channel. Gloo's calls and the uses of a store order ranks in this way.
struct HostSignalled {
  ContextId context;
  std::uint64_t channel;
};
struct HostAwaited {
  ContextId context;
  std::uint64_t channel;
};

struct TrailNoted {
  ContextId context;
  const NoteTrail& trail;
};

// Only if the job has a timeline. The one check that wants the spans may take them.
struct SpansAdded {
  ContextId context;
  AddSpans& spans;
};

// A rank has told of its training. The note is an encoded training::Note.
struct TrainingNoted {
  ContextId context;
  const Bytes& note;
};

struct MemoryNoted {
  ContextId context;
  const MemoryUse& use;
};

struct FaultFired {
  ContextId context;
  Fault::Kind kind;
};

struct Exited {
  ContextId context;
  bool is_clean;  // a rank that has ended with status 0, and with no error or excuse
};

// A request has been carried out, with all the transfers that it has let start.
struct RequestHandled {};

// The test that a context's own process runs has failed.
struct TestFailed {
  ContextId context;
  Site site;
  std::string error;
};

// No request will come from the current world any more.
struct WorldEnded {};

// There is an error, and the verdict is about to be chosen. This is the last chance to add one.
struct Deciding {};

// The verdict's root cause, to which a check may add what led up to it.
struct Explaining {
  Finding& finding;
};

// The verdict, before which a check may put a finding that it has followed from.
struct Decided {
  std::vector<Finding>& findings;
};

// A copy of the report is going out, at the job's end or before.
struct Reporting {
  Report& report;
};

}  // namespace manyrank::sim::event
