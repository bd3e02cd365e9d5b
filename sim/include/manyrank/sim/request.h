#pragma once

// Everything a context can say to the engine, and the one answer it can get.

#include <any>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "manyrank/sim/controls.h"
#include "manyrank/sim/ids.h"
#include "manyrank/sim/memory_use.h"
#include "manyrank/sim/report.h"
#include "manyrank/sim/stream.h"

namespace manyrank::sim {

// Gives the site the next SiteId.
struct DefineSite {
  Site site;
  static auto fields(auto& self) { return std::tie(self.site); }
};

// The context is `rank` of `size` in the world of that name. One job may see many worlds.
struct Identify {
  std::string world;
  int rank = 0;
  int size = 0;
  static auto fields(auto& self) { return std::tie(self.world, self.rank, self.size); }
};

// The context is done with the world of that name, or with all if the name is empty.
struct LeaveWorld {
  std::string world;
  static auto fields(auto& self) { return std::tie(self.world); }
};

// Queues a transfer. It starts once `after`, and all earlier transfers of its lanes, have
// finished. Only the Fabric reads the payload.
struct Submit {
  Ticket ticket{};
  std::vector<Ticket> after;
  std::vector<LaneId> lanes;
  SiteId site{};
  Bytes payload;
  int device = -1;      // of its streams, if it is on any
  bool severs = false;  // it has no payload, and makes the communicators of its lanes fail
  std::any object;      // in place of the payload, on a Link that passes objects
  // For the order between ranks' CPUs. `past` is `after` with the finished transfers too, and
  // `waited` has those that the CPU has waited for since it last said so.
  std::vector<Ticket> past;
  std::vector<Ticket> waited;
  static auto fields(auto& self) {
    return std::tie(self.ticket, self.after, self.lanes, self.site, self.payload, self.device,
                    self.severs, self.past, self.waited);
  }
};

enum class Hold : std::uint8_t {
  host_sync,   // a real GPU would hold the host here too
  queue_full,  // likewise
  tensor_op,   // only our devices do: they cannot queue an op behind a transfer
  watchful,    // a host sync that ends too when a communicator fails
  verdict,     // after a Flag: for good, if that has turned out to be an error
  withdrawn,
  host_call,   // a call that blocks the CPU itself, such as one of Gloo
  open_ended,  // likewise, but what the engine cannot see may end it, as with a wait on a store
  timed_out,   // only the engine sets this
};

// A program's own timeout for a wait. Time does not count while the peers only run tensor ops.
struct WaitLimit {
  double seconds = 0;        // 0 is none
  bool is_expected = false;  // the program goes on after it, so the wait is part of no deadlock
};

// The program's own timeout for each transfer of a lane; 0 is none. One that passes is a warning.
struct LimitLane {
  LaneId lane{};
  double seconds = 0;
};

// Holds a thread until the transfers have finished. With no tickets, it only asks which transfers
// have finished.
struct Await {
  WaitId id{};
  std::vector<Ticket> tickets;
  Hold hold{};
  SiteId site{};
  bool bystanders = false;  // the context has threads that have not used a device, but may
  WaitLimit limit;
  static auto fields(auto& self) {
    return std::tie(self.id, self.tickets, self.hold, self.site, self.bystanders, self.limit);
  }
};

// The held thread was interrupted and waits no more.
struct Withdraw {
  WaitId id{};
};

// Gives up the lane's unfinished transfers: they count as finished and move no data.
struct Cancel {
  LaneId lane{};
};

// A thread of the context began (+1) or ceased (-1) to use the devices.
struct CountThread {
  int change = 0;
};

// The program communicates through a group that the engine cannot see.
struct NoteUnchecked {
  std::string group;
  static auto fields(auto& self) { return std::tie(self.group); }
};

// Something that the user should read once, however many ranks say it.
struct Notice {
  std::string text;
  SiteId site{};  // if it has one, the text follows that line's name
  static auto fields(auto& self) { return std::tie(self.text, self.site); }
};

// The context's program has raised an error that nothing caught, or has passed a bad buffer.
struct Fail {
  FindingKind kind = FindingKind::rank_failed;
  std::string error;
  Site site;
  std::string traceback;
  int rank = -1;            // if not the context's own
  bool is_warning = false;  // for invalid_launch only
  static auto fields(auto& self) {
    return std::tie(self.kind, self.error, self.site, self.traceback, self.rank, self.is_warning);
  }
};

// The context is gone. Transfers it left behind can still finish.
struct Exit {
  enum class Cause : std::uint8_t { status, signal, vanished };
  Cause cause = Cause::status;
  int number = 0;
};

// The program has ended or failed, and its exit handlers are running. Only hosts read this.
struct BeginExit {};

// A mistake that the context has found in its own work, and after which it could go on.
struct Flag {
  struct Row {
    SiteId site{};
    std::string what;
    int rank = -1;  // if not the context's own
    static auto fields(auto& self) { return std::tie(self.site, self.what, self.rank); }
  };

  FindingKind kind{};
  std::string headline;
  std::vector<Row> rows;
  std::string advice;
  bool is_warning = false;
  static auto fields(auto& self) {
    return std::tie(self.kind, self.headline, self.rows, self.advice, self.is_warning);
  }
};

// The context creates its next process group, in a call that all ranks of the world must make.
struct DeclareGroup {
  Identify self;
  std::vector<int> members;
  SiteId site{};
  bool needs_outsiders = false;  // its members wait for the other ranks too
  bool may_share_name = false;   // with another group, as far as its creation goes
  static auto fields(auto& me) {
    return std::tie(me.self, me.members, me.site, me.needs_outsiders, me.may_share_name);
  }
};

// The context's first allocation on a device.
struct UseDevice {
  int node = 0;
  int device = 0;
  SiteId site{};
};

// A loss scaler has looked for values that are not finite.
struct CheckFinite {};

// The context has asked for a fault of its own. The job must not end without it.
struct ExpectFault {
  Fault fault;
};

// The context has come to the call of a fault. The next reply says whether it strikes.
struct ReachFaultPoint {
  Fault fault;
  SiteId site{};
};

using Tempt = ReachFaultPoint;  // its released name

// If one context of this attempt fails, their launcher ends them all and starts new ones.
struct Restartable {
  std::string attempt;
  static auto fields(auto& self) { return std::tie(self.attempt); }
};

// A debugger has taken (+1) or released (-1) a thread, so time says nothing.
struct Pause {
  int change = 0;
};

// On os::stack_signal() this thread writes its stack; see stacks.h. Only hosts read this.
struct OfferStack {
  int process = 0;
  int thread = 0;
  int expected_rank =
      -1;  // if a launcher has named one for a process that has not joined as it yet
};

// For the timeline: a transfer, or ops that follow each other at one site.
struct Span {
  Stream stream;
  Step step{};  // its last
  Ticket ticket{};
  SiteId site{};
  std::string name;
  bool backward = false;
  std::int64_t memory = 0;  // the most that the context had on the device
  double seconds = 0;
  std::vector<Event::Entry> after;
  static auto fields(auto& self) {
    return std::tie(self.stream, self.step, self.ticket, self.site, self.name, self.backward,
                    self.memory, self.seconds, self.after);
  }
};

struct AddSpans {
  int node = 0;
  std::vector<Span> spans;
  static auto fields(auto& self) { return std::tie(self.node, self.spans); }
};

// What the context's program has lately done on the CPU, which may explain a later hang.
struct NoteTrail {
  // A value that it has fetched from a device, as `.item()` does.
  struct Read {
    SiteId site{};
    std::string value;
    static auto fields(auto& self) { return std::tie(self.site, self.value); }
  };
  // An exception that it has caught. A negative `count` takes one back that has gone on outward.
  struct Caught {
    SiteId raised{};
    SiteId handled{};
    std::string type;
    std::string text;
    int count = 1;
    static auto fields(auto& self) {
      return std::tie(self.raised, self.handled, self.type, self.text, self.count);
    }
  };

  std::vector<Read> reads;
  std::vector<Caught> caught;
  static auto fields(auto& self) { return std::tie(self.reads, self.caught); }
};

// The context is running tensor ops, and will say so again for as long as it does. Only hosts read
// this.
struct NoteWork {};

// The context is about to write a key of a store, or has read one; see Engine::host_signalled.
struct UseStore {
  std::uint64_t channel = 0;
  bool writes = false;
  std::vector<Ticket> waited;  // as in Submit
  static auto fields(auto& self) { return std::tie(self.channel, self.writes, self.waited); }
};

// The context's CPU uses a file or a folder.
struct UseFile {
  enum class Kind : std::uint8_t {
    read,
    write,    // from the start, so that the old contents are lost
    remove,   // or rename it to something else
    replace,  // by renaming a finished file to this name
    publish,  // all that the CPU has done so far comes before a later `observe` of the name
    observe,
    lock,    // as observe; and until the next `publish`, so does what the CPU does from now on
    hide,    // the program can order its ranks in a way that is not seen, which `name` says
    search,  // as observe: the program asks whether the file is there, or lists the folder
    follow,  // the CPU comes after all that any other has done so far
  };

  Kind kind{};
  std::string name;  // the canonical path; with a last slash, a folder's listing
  SiteId site{};
  bool is_there = false;  // already, for a `search`, and for a use that would create the file
  int node = 0;
  std::vector<Ticket> waited;  // as in Submit
  static auto fields(auto& self) {
    return std::tie(self.kind, self.name, self.site, self.is_there, self.node, self.waited);
  }
};

// What a rank has seen of its own training: an encoded training::Note.
struct NoteTraining {
  Bytes note;
  static auto fields(auto& self) { return std::tie(self.note); }
};

// A rank sends this for each of its devices when it ends or fails, and may do so before.
struct NoteMemory {
  MemoryUse use;
  static auto fields(auto& self) { return std::tie(self.use); }
};

using Request =
    std::variant<DefineSite, Identify, Submit, Await, Withdraw, Cancel, CountThread, NoteUnchecked,
                 Notice, Fail, Exit, Flag, DeclareGroup, UseDevice, CheckFinite, ExpectFault,
                 ReachFaultPoint, Pause, OfferStack, AddSpans, Restartable, BeginExit, NoteTrail,
                 NoteWork, UseStore, NoteTraining, UseFile, LeaveWorld, LimitLane, NoteMemory>;

struct Completion {
  Ticket ticket{};
  Bytes result;
  static auto fields(auto& self) { return std::tie(self.ticket, self.result); }
};

// Answers an Await.
struct Reply {
  WaitId id{};
  std::vector<Completion> finished;  // all that no earlier reply has named
  std::string abort_reason;          // not empty once a finding has ended the world
  std::vector<Ticket> broken;        // all that a failed communicator keeps from finishing
  bool struck = false;               // the fault that the context has just reached strikes it
  bool timed_out = false;            // the wait's limit has passed
  static auto fields(auto& self) {
    return std::tie(self.id, self.finished, self.abort_reason, self.broken, self.struck,
                    self.timed_out);
  }
};

}  // namespace manyrank::sim
