#pragma once

// Everything a context can say to the engine, and the one answer it can get.

#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "manyrank/sim/ids.h"
#include "manyrank/sim/report.h"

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

// Queues a transfer. It starts once `after`, and all earlier transfers of its lanes, have
// finished. Only the Fabric reads the payload.
struct Submit {
  Ticket ticket{};
  std::vector<Ticket> after;
  std::vector<LaneId> lanes;
  SiteId site{};
  Bytes payload;
  static auto fields(auto& self) {
    return std::tie(self.ticket, self.after, self.lanes, self.site, self.payload);
  }
};

enum class Hold : std::uint8_t {
  host_sync,   // a real GPU would hold the host here too
  queue_full,  // likewise
  tensor_op,   // only our devices do: they cannot queue an op behind a transfer
};

// Holds a thread until the transfers have finished. With no tickets, it only fetches news.
struct Await {
  WaitId id{};
  std::vector<Ticket> tickets;
  Hold hold{};
  SiteId site{};
  bool bystanders = false;  // the context has threads that have not used a device, but may
  static auto fields(auto& self) {
    return std::tie(self.id, self.tickets, self.hold, self.site, self.bystanders);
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
  static auto fields(auto& self) { return std::tie(self.text); }
};

// The context's program has raised an error that nothing caught, or has passed a bad buffer.
struct Fail {
  FindingKind kind = FindingKind::rank_failed;
  std::string error;
  Site site;
  std::string traceback;
  int rank = -1;  // if not the context's own
  static auto fields(auto& self) {
    return std::tie(self.kind, self.error, self.site, self.traceback, self.rank);
  }
};

// The context is gone. Transfers it left behind can still finish.
struct Exit {
  enum class Cause : std::uint8_t { status, signal, vanished };
  Cause cause = Cause::status;
  int number = 0;
};

using Request = std::variant<DefineSite, Identify, Submit, Await, Withdraw, Cancel, CountThread,
                             NoteUnchecked, Notice, Fail, Exit>;

struct Completion {
  Ticket ticket{};
  Bytes result;
  static auto fields(auto& self) { return std::tie(self.ticket, self.result); }
};

// Answers an Await.
struct Reply {
  WaitId id{};
  std::vector<Completion> finished;  // all that no earlier reply has named
  std::string abort_reason;          // not empty once a finding has ended the job
  static auto fields(auto& self) { return std::tie(self.id, self.finished, self.abort_reason); }
};

}  // namespace manyrank::sim
