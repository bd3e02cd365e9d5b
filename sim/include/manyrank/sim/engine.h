#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "manyrank/sim/fabric.h"
#include "manyrank/sim/match.h"
#include "manyrank/sim/report.h"
#include "manyrank/sim/request.h"

namespace manyrank::sim {

class CardShare;

// A context's device memory, as the engine reaches it.
class AddressSpace {
 public:
  virtual ~AddressSpace() = default;
  // Null if the bytes are not device memory. Valid until the engine gets its next request.
  virtual std::byte* resolve(Address address, std::size_t size) = 0;
  // Not null if those bytes are on the GPU, where only its queue may touch them.
  [[nodiscard]] virtual CardShare* card() const { return nullptr; }
};

// What the engine knows of one context.
struct ContextState {
  struct Transfer {
    Submit request;  // `after` keeps only what has not finished
    std::vector<Ticket> dependents;
    bool started = false;
  };

  int rank = -1;  // -1 for a process that is no rank, such as a launcher
  bool seated = false;
  bool finished = false;
  bool running = false;  // a rank that has neither finished nor all of its threads held
  int threads = 1;
  std::shared_ptr<AddressSpace> memory;
  std::vector<Site> sites{Site{}};
  std::map<Ticket, Transfer> transfers;  // the unfinished ones
  std::map<LaneId, Ticket> lane_tails;   // the last unfinished transfer of each lane
  std::vector<Await> waits;
  std::vector<Completion> news;
  std::uint64_t checked_calls = 0;
  SiteId last_site{};
  bool halted = false;      // it has made an error, and waits for the verdict
  std::string attempt;      // its launcher's attempt, if another may follow
  bool excused = false;     // its end follows from a fault on demand, or leads to a restart
  bool struck = false;      // a fault has struck it, which its next reply will say
  std::set<Ticket> broken;  // transfers on a communicator that has failed

  [[nodiscard]] bool has_free_thread() const {
    return !finished && (waits.empty() || std::ssize(waits) < threads);
  }
};

// The state of one job. It has no threads, clock or I/O: a host feeds it requests, one at a
// time, and carries its replies back.
class Engine {
 public:
  // `seats` is the number of ranks that the host starts itself; they are contexts 0 to seats - 1.
  // With none, ranks may appear at any time, so the engine never concludes that one will not.
  // A host that gives `controls` also promises to call decide() soon after has_suspects(). Until
  // then, or until no rank runs, the other ranks can add to an error. Otherwise it ends the job.
  Engine(std::unique_ptr<Fabric> fabric, int seats, const std::optional<Controls>& controls = {});
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  ~Engine();

  // For hosts.
  ContextId add_context();
  void attach(ContextId id, std::shared_ptr<AddressSpace> memory);
  void handle(ContextId id, Request request);
  std::vector<std::pair<ContextId, Reply>> take_replies();
  // Nothing has happened for a while. Ranks that can never go on are now reported even if others
  // still run, and threads that have not used a device are taken to be idle.
  void settle();
  // The same for a job in which some contexts have been active lately. Those are taken to go on.
  void settle(const std::set<ContextId>& active);
  // Ends the job with `internal-error`: the engine or its host has thrown this.
  void give_up(const std::exception& error);
  // Nothing has happened for `seconds`, too long for a job in which someone waits.
  void declare_stall(double seconds, bool even_if_idle = false);
  void add_stacks(std::string stacks);
  [[nodiscard]] bool has_suspects() const;
  void decide();
  // In a serial job, the rank that runs. If it sleeps, another can be let run beside it.
  [[nodiscard]] std::optional<ContextId> turn() const { return turn_; }
  void lend_turn();
  [[nodiscard]] bool is_paused() const { return pauses_ > 0; }
  // No request will come any more.
  void conclude();
  [[nodiscard]] bool aborted() const { return !report_.findings.empty(); }
  [[nodiscard]] const Report& report() const { return report_; }
  // With the warnings and the timeline.
  [[nodiscard]] Report full_report() const;

  // For the fabric.
  void finish(TransferId transfer, Bytes result = {});
  // Call before finishing its transfers.
  void matched(Match match);
  // An error. The transfers that it concerns must stay unfinished.
  void report(Finding finding);
  void report(Remark remark);
  // A mistake that the rules may let pass. True if they do not, and it is an error.
  bool weigh(Remark remark, Severity usual);
  // A warning, unless a loss scaler of that context looks at its gradients later.
  void note_overflow(ContextId id, const Remark& remark);
  void claim_device(ContextId id, int rank, int node, int device);
  // A failed communicator keeps the transfer from finishing.
  void mark_broken(TransferId transfer);
  [[nodiscard]] bool wants_timeline() const;
  void count_checked_call(ContextId id);
  [[nodiscard]] std::byte* resolve(ContextId id, Address address, std::size_t size) const;
  [[nodiscard]] const Site& site(ContextId id, SiteId site) const;
  [[nodiscard]] std::optional<ContextId> find_rank(const std::string& world, int rank) const;

  // For analyses.
  [[nodiscard]] const ContextState& context(ContextId id) const;
  [[nodiscard]] std::size_t context_count() const { return contexts_.size(); }
  [[nodiscard]] bool is_on_gpu() const { return on_gpu_; }
  [[nodiscard]] bool admits_newcomers() const { return seats_ == 0; }
  [[nodiscard]] const Fabric& fabric() const { return *fabric_; }

 private:
  struct Checks;

  void apply(ContextId id, DefineSite request);
  void apply(ContextId id, Identify request);
  void apply(ContextId id, Submit request);
  void apply(ContextId id, Await request);
  void apply(ContextId id, Withdraw request);
  void apply(ContextId id, Cancel request);
  void apply(ContextId id, CountThread request);
  void apply(ContextId id, NoteUnchecked request);
  void apply(ContextId id, Notice request);
  void apply(ContextId id, Pause request);
  static void apply(ContextId /*id*/, OfferStack /*request*/) {}
  static void apply(ContextId /*id*/, BeginExit /*request*/) {}

  // In engine_findings.cpp.
  void apply(ContextId id, Fail request);
  void apply(ContextId id, Exit request);
  void apply(ContextId id, Flag request);
  void apply(ContextId id, const DeclareGroup& request);
  void apply(ContextId id, UseDevice request);
  void apply(ContextId id, CheckFinite request);
  void apply(ContextId id, ExpectFault request);
  void apply(ContextId id, ReachFaultPoint request);
  void apply(ContextId id, AddSpans request);
  void apply(ContextId id, Restartable request);
  bool leave_to_launcher(ContextId id, const Remark& failure);
  void weigh_all(std::vector<Remark> remarks, Severity usual);
  void weigh_groups(const std::vector<Remark>& remarks);
  void report_hazards();
  void look_for_deadlock(bool trust_bystanders);
  void end_with(std::vector<Finding> findings);
  [[nodiscard]] bool is_excused(ContextId id) const;

  ContextState& state(ContextId id);
  void start_ready_transfers();
  // Answers the waits that are over and brings the context's bookkeeping up to date.
  void refresh(ContextId id);
  static bool still_holds(const ContextState& context, const Await& wait);
  static bool waits_for_broken(const ContextState& context, std::vector<Ticket> tickets);
  bool pass_turn();

  std::unique_ptr<Fabric> fabric_;
  int seats_;
  bool on_gpu_;
  std::unique_ptr<Checks> checks_;
  std::deque<ContextState> contexts_;
  std::map<std::pair<std::string, int>, ContextId> ranks_;
  int running_ranks_ = 0;
  std::deque<TransferId> ready_;
  std::vector<std::pair<ContextId, Reply>> replies_;
  Report report_;
  std::optional<Finding> group_mismatch_;
  bool ended_by_exception_ = false;
  bool is_concluded_ = false;
  std::optional<ContextId> turn_;
  bool has_had_turn_ = false;
  int pauses_ = 0;
};

}  // namespace manyrank::sim
