#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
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

enum class RankState : std::uint8_t {
  running,   // one of its threads is free to make a request
  held,      // all of its threads wait for a reply
  halted,    // it has made an error, and waits for the verdict
  finished,  // it is gone
};

// What the engine would need I/O to learn. Its host answers instead.
struct Surroundings {
  // The source line of a site in compiled code. Asked only for findings and pictures.
  std::function<Site(const Site&)> source_line;
  bool gpu_is_emulated = false;

  static Surroundings of_this_process();
};

// The test for which a context works. Between two tests, it has no id.
struct Test {
  std::uint64_t run = 0;  // tells it from all others of the job, and from other runs of itself
  std::string id;
  std::vector<std::string> excused;  // the kinds that it provokes on purpose; "*" stands for all
  bool runs_here = false;  // the context's own process runs it, and does not only serve it
};

// A copy of all that the engine knows of one context.
struct ContextState {
  struct Transfer {
    Submit request;  // `after` keeps only what has not finished
    std::vector<Ticket> dependents;
    bool started = false;
  };

  int rank = -1;        // -1 for a process that is no rank, such as a launcher
  bool seated = false;  // the host has started it as a rank
  bool finished = false;
  bool running = false;  // a rank that has neither finished nor all of its threads held
  int threads = 1;
  std::shared_ptr<AddressSpace> memory;
  std::vector<Site> sites{Site{}};
  std::map<Ticket, Transfer> transfers;  // the unfinished ones
  std::map<LaneId, Ticket> lane_tails;   // the last unfinished transfer of each lane
  std::vector<Await> waits;
  std::vector<Completion> news;  // what has finished since its last reply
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
  Engine(std::unique_ptr<Fabric> fabric, int seats, const std::optional<Controls>& controls = {},
         Surroundings surroundings = Surroundings::of_this_process());
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  ~Engine();

  // For hosts.
  // From now on an error ends only its world, and the job goes on. That is always so in a test.
  void separate_worlds();
  ContextId add_context();
  void attach(ContextId id, std::shared_ptr<AddressSpace> memory);
  void handle(ContextId id, Request request);
  std::vector<std::pair<ContextId, Reply>> take_replies();
  // The same two for a host that reuses its buffers. Contents are swapped and not copied: the
  // request is left with stale values, and `deliver` may leave any in the reply.
  void handle_swapping(ContextId id, Request& request);
  void deliver_replies(const std::function<void(ContextId, Reply&)>& deliver);
  // Nothing has happened for a while. Ranks that can never go on are now reported even if others
  // still run, and threads that have not used a device are taken to be idle.
  void settle();
  // The same for a job in which some contexts have been active lately. Those are taken to go on.
  void settle(const std::set<ContextId>& active);
  // Ends the job with `internal-error`: the engine or its host has thrown this.
  void give_up(const std::exception& error);
  // Nothing has happened for `seconds`, too long for a job in which someone waits. True if that has
  // ended a world.
  bool declare_stall(double seconds, bool even_if_idle = false);
  // The worlds that it has ended and that have no stacks yet.
  [[nodiscard]] std::vector<WorldId> stalled_worlds() const;
  void add_stacks(std::string stacks, WorldId world = {});
  [[nodiscard]] bool has_suspects() const;
  [[nodiscard]] std::vector<WorldId> suspect_worlds() const;
  void decide();
  void decide(WorldId world);
  // The shortest timeout of the program's own that may be running; 0 if there is none.
  [[nodiscard]] double shortest_timeout() const;
  // `elsewhere` says how many of these seconds a running context has spent outside tensor ops.
  void pass_time(double seconds, const std::function<double(ContextId)>& elsewhere);
  // Whether its world has a verdict, and it has not left that world. A test gets until the next
  // stall to end its ranks itself.
  [[nodiscard]] bool lingers(ContextId id) const;

  void note_test(ContextId id, Test test);
  // The test that this context runs has failed, so it may have left out calls.
  void note_failed_test(ContextId id, Site site, std::string error);
  // What has been found during one run of a test, without waiting any longer for its ranks.
  Report report_of_test(std::uint64_t run);

  // In a serial job, the rank that runs. If it sleeps, another can be let run beside it.
  [[nodiscard]] std::optional<ContextId> turn() const;
  void lend_turn();
  [[nodiscard]] bool is_paused() const;
  // No request will come any more.
  void conclude();
  [[nodiscard]] bool aborted() const;
  [[nodiscard]] const Report& report() const;
  // With the findings of all worlds, the warnings and the timeline.
  [[nodiscard]] Report full_report() const;

  // For the fabric.
  void finish(TransferId transfer, Bytes result = {});
  // Call before finishing its transfers.
  void matched(Match match);
  // The same for transfers that have waited for each other, but are no calls of a communicator.
  void met(std::span<const TransferId> transfers);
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
  [[nodiscard]] const Controls& controls() const;
  [[nodiscard]] bool wants_timeline() const;
  void count_checked_call(ContextId id);
  void count_gloo_call();
  // What a context did before it signals on a channel comes before what another does after it has
  // awaited that channel. A job has a bounded number of channels.
  void host_signalled(ContextId id, std::uint64_t channel);
  void host_awaited(ContextId id, std::uint64_t channel);
  [[nodiscard]] std::byte* resolve(ContextId id, Address address, std::size_t size) const;
  // Null once the context and its transfers have finished.
  [[nodiscard]] AddressSpace* memory_of(ContextId id) const;
  // As a source line, for a finding.
  [[nodiscard]] const Site& site(ContextId id, SiteId site) const;
  [[nodiscard]] std::optional<ContextId> find_rank(const std::string& world, int rank) const;
  // Whether the context is of the world that a finding would now belong to.
  [[nodiscard]] bool is_in_current_world(ContextId id) const;

  // For analyses.
  [[nodiscard]] WorldId world_of(ContextId id) const;
  // -1 for a process that is no rank, such as a launcher.
  [[nodiscard]] int rank_of(ContextId id) const;
  [[nodiscard]] RankState state_of(ContextId id) const;
  // A copy, which each request then brings up to date. That is slow, unlike the two above.
  [[nodiscard]] const ContextState& context(ContextId id) const;
  [[nodiscard]] std::size_t context_count() const;
  [[nodiscard]] bool is_on_gpu() const;
  [[nodiscard]] bool admits_newcomers() const;
  [[nodiscard]] const Fabric& fabric() const;

 private:
  struct Parts;

  // The parts, for a function that may change what context() shows.
  Parts& change();

  std::unique_ptr<Parts> parts_;
};

}  // namespace manyrank::sim
