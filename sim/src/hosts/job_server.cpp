#include "manyrank/sim/job_server.h"

#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <thread>

#include "hosts/channel.h"
#include "hosts/remote_space.h"
#include "hosts/test_runners.h"
#include "hosts/watchdog.h"
#include "manyrank/sim/engine.h"

namespace manyrank::sim {
namespace {

constexpr double kTickSeconds = 0.25;
// What the ranks of a world that has failed get to end, or to go on to another world.
constexpr double kLingerSeconds = 3;
constexpr double kExitSeconds = 20;  // once their exit handlers run

}  // namespace

class JobServer::Impl {
 public:
  Impl(const ServerOptions& options, std::unique_ptr<Fabric> fabric)
      : options_(options),
        engine_(std::move(fabric), options.seats, options.controls),
        watchdog_(
            options.stall_seconds,
            options.stalls_when_idle ? Watchdog::IdleStalls::always
                                     : Watchdog::IdleStalls::unless_working,
            [this](ContextId id, OfferStack offer) { return stack_of(id, offer); },
            [this](ContextId id) { return activity_of(id); }),
        ledger_file_(os::shared_memory(ledger_bytes())),
        ledger_(ledger_file_, ledger_bytes()) {
    if (options.separates_worlds) engine_.separate_worlds();
    std::tie(listener_, address_) = os::listen_local();
    std::tie(verdict_in_, verdict_out_) = os::socket_pair();
    std::tie(stop_in_, stop_out_) = os::socket_pair();
  }

  void start() {
    watchdog_.start();
    thread_ = std::thread([this] { serve(); });
  }

  void stop() {
    if (!thread_.joinable()) return;
    ring(stop_in_);
    thread_.join();
    const std::lock_guard lock(mutex_);
    guarded([&] {
      for (Peer& peer : peers_) read(peer);
      engine_.conclude();
    });
    peers_.clear();
    listener_ = {};
  }

  void rank_exited(int seat, Exit exit) {
    const std::lock_guard lock(mutex_);
    const auto id = static_cast<ContextId>(seat);
    guarded([&] {
      for (Peer& peer : peers_) {
        if (peer.context == id) read(peer);
      }
      handle(id, exit);
    });
    deliver();
  }

  [[nodiscard]] Report report() {
    const std::lock_guard lock(mutex_);
    Report report = engine_.full_report();
    if (report.ranks == 0) report.ranks = options_.topology.devices();
    return report;
  }

  [[nodiscard]] std::pair<std::uint64_t, std::int64_t> progress() {
    const std::lock_guard lock(mutex_);
    std::int64_t most = 0;
    for (const std::atomic<std::int64_t>& reserved : ledger())
      most = std::max(most, reserved.load());
    return {engine_.report().checked_calls, most};
  }

  [[nodiscard]] bool has_verdict() {
    const std::lock_guard lock(mutex_);
    return engine_.aborted();
  }

  [[nodiscard]] bool has_exiting_ranks() {
    const std::lock_guard lock(mutex_);
    return std::ranges::any_of(peers_, [&](const Peer& peer) {
      return peer.is_exiting && !peer.gone &&
             engine_.state_of(peer.context.value()) != RankState::finished;
    });
  }

  [[nodiscard]] const std::string& address() const { return address_; }
  [[nodiscard]] int verdict_fd() const { return verdict_out_.get(); }

 private:
  struct Peer {
    Channel channel;
    std::optional<ContextId> context;  // once it has said hello
    std::shared_ptr<RemoteSpace> space;
    int node = 0;
    bool gone = false;
    bool is_exiting = false;
    int process = 0;
    bool runs_tests = false;  // then it has no context
    std::optional<double> lingers_since;
  };

  template <typename Step>
  void guarded(const Step& step) {
    try {
      step();
    } catch (const std::exception& error) {
      engine_.give_up(error);
    }
  }

  static void ring(const os::Fd& bell) { os::send(bell, Bytes(1)); }

  [[nodiscard]] std::size_t ledger_bytes() const {
    return options_.topology.devices() * sizeof(std::int64_t);
  }

  [[nodiscard]] Ledger ledger() const {
    return {reinterpret_cast<std::atomic<std::int64_t>*>(ledger_.data()),
            static_cast<std::size_t>(options_.topology.devices())};
  }

  void serve() {
    double tick = kTickSeconds;
    for (std::vector<int> fds{stop_out_.get(), listener_.get()};;) {
      const std::vector<std::size_t> readable =
          os::wait_readable(fds, static_cast<int>(tick * 1000));
      if (!readable.empty() && readable.front() == 0) return;
      const std::lock_guard lock(mutex_);
      guarded([&] {
        for (const std::size_t index : readable) {
          if (index == 1) {
            if (os::Fd socket = os::accept_local(listener_)) {
              peers_.push_back({Channel(std::move(socket))});
            }
          } else {
            read(peers_[index - 2]);
          }
        }
        answer_test_runners();
        watchdog_.check(engine_);
        end_lingering_ranks();
      });
      tick = std::min(kTickSeconds, ProgramClock::interval(engine_));
      deliver();
      std::erase_if(peers_, [](const Peer& peer) { return peer.gone; });
      fds.resize(2);
      for (const Peer& peer : peers_) fds.push_back(peer.channel.fd());
    }
  }

  void read(Peer& peer) {
    if (peer.gone) return;
    const bool open = peer.channel.fill();
    if (!peer.context && !peer.runs_tests) {
      if (const auto hello = peer.channel.next<Hello>()) greet(peer, *hello);
    }
    peer.gone |= !open;
    if (peer.gone && peer.runs_tests) tests_.remove_runner(peer.process);
    if (!peer.context) return;
    const ContextId id = *peer.context;
    while (auto request = peer.channel.next<Request>()) {
      peer.is_exiting |= std::holds_alternative<BeginExit>(*request);
      const WorldId world = engine_.world_of(id);
      handle(id, std::move(*request));
      if (engine_.world_of(id) != world) ++peer.space->counters().scope;
    }
    if (!peer.gone) return;

    tests_.remove_context(id);
    const std::size_t devices = options_.topology.devices_per_node;
    for (std::size_t device = 0; device < devices; ++device) {
      ledger()[peer.node * devices + device] -= peer.space->usage(devices)[device];
    }
    if (static_cast<int>(id) >= options_.seats) handle(id, Exit{.cause = Exit::Cause::vanished});
  }

  void answer_test_runners() {
    for (Peer& runner : peers_) {
      if (!runner.runs_tests || runner.gone) continue;
      const std::optional<TestRequest> request = runner.channel.next<TestRequest>();
      if (!request) continue;
      // What its ranks have said before must count for the right test.
      for (Peer& peer : peers_) read(peer);
      std::string answer = "{}";
      guarded([&] { answer = tests_.answer(runner.process, *request); });
      if (std::holds_alternative<BeginTest>(*request)) begin_test(runner.process);
      runner.channel.send(answer);
    }
  }

  void begin_test(int runner) {
    watchdog_.note_test();
    for (Peer& peer : peers_) {
      if (peer.context && tests_.works_for(*peer.context, runner)) ++peer.space->counters().scope;
    }
  }

  // PyTorch's watchdog also takes a process down whose communicator has failed.
  void end_lingering_ranks() {
    const double now = os::coarse_seconds();
    if (now - last_look_for_lingerers_ < kTickSeconds) return;
    last_look_for_lingerers_ = now;
    for (Peer& peer : peers_) {
      if (peer.gone || !peer.context || peer.process == getpid() ||
          !engine_.lingers(*peer.context)) {
        peer.lingers_since.reset();
      } else if (!peer.lingers_since) {
        peer.lingers_since = now;
      } else if (now - *peer.lingers_since >= (peer.is_exiting ? kExitSeconds : kLingerSeconds)) {
        os::kill_process(peer.process);
      }
    }
  }

  void greet(Peer& peer, const Hello& hello) {
    peer.process = hello.process;
    peer.runs_tests = hello.seat == Hello::kTestRunner;
    if (peer.runs_tests) return tests_.add_runner(peer.process);
    if (hello.node < 0 || hello.node >= options_.topology.nodes || hello.seat >= options_.seats) {
      peer.gone = true;
      return;
    }
    peer.space = std::make_shared<RemoteSpace>(peer.channel.take_attachment(), hello);
    peer.node = hello.node;
    peer.context = hello.seat >= 0 ? static_cast<ContextId>(hello.seat) : engine_.add_context();
    engine_.attach(*peer.context, peer.space);
    tests_.add_context(*peer.context, peer.process);
    peer.channel.send(Welcome{options_.topology, options_.controls}, ledger_file_);
  }

  void handle(ContextId id, Request request) {
    watchdog_.hear(id, request);
    // The requests behind this one have been read already, and still need their replies.
    guarded([&] { engine_.handle(id, std::move(request)); });
  }

  std::string stack_of(ContextId id, OfferStack offer) {
    const auto peer = std::ranges::find(peers_, id, &Peer::context);
    if (peer == peers_.end() || peer->gone ||
        !os::signal_thread(offer.process, offer.thread, os::stack_signal()))
      return "";
    return await_stack([&] { return peer->space->stack(); });
  }

  std::optional<ProgramClock::Activity> activity_of(ContextId id) {
    const auto peer = std::ranges::find(peers_, id, &Peer::context);
    // The ops on a GPU are not seen.
    if (peer == peers_.end() || peer->gone || options_.controls.on_gpu) return std::nullopt;
    return ProgramClock::Activity{peer->process, peer->space->counters().work};
  }

  void deliver() {
    for (const auto& [context, reply] : engine_.take_replies()) {
      const bool is_released =
          reply.abort_reason.empty() || !engine_.aborted() || options_.release_ranks;
      for (Peer& peer : peers_) {
        if (peer.context == context && (is_released || peer.is_exiting)) peer.channel.send(reply);
      }
    }
    if (engine_.aborted() && !std::exchange(announced_, true)) ring(verdict_in_);
  }

  ServerOptions options_;
  std::mutex mutex_;
  Engine engine_;
  Watchdog watchdog_;
  TestRunners tests_{engine_};
  double last_look_for_lingerers_ = 0;
  os::Fd ledger_file_;
  os::Mapping ledger_;
  os::Fd listener_;
  std::string address_;
  os::Fd verdict_in_, verdict_out_, stop_in_, stop_out_;
  std::vector<Peer> peers_;  // only the serving thread adds and removes
  bool announced_ = false;
  std::thread thread_;
};

JobServer::JobServer(const ServerOptions& options, std::unique_ptr<Fabric> fabric)
    : impl_(std::make_unique<Impl>(options, std::move(fabric))) {}

JobServer::~JobServer() {
  try {
    impl_->stop();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): nobody wants the report
  }
}

void JobServer::start() { impl_->start(); }

Report JobServer::stop() {
  impl_->stop();
  return impl_->report();
}

const std::string& JobServer::address() const { return impl_->address(); }
int JobServer::verdict_fd() const { return impl_->verdict_fd(); }
bool JobServer::has_verdict() const { return impl_->has_verdict(); }
bool JobServer::has_exiting_ranks() const { return impl_->has_exiting_ranks(); }
Report JobServer::report() const { return impl_->report(); }
std::pair<std::uint64_t, std::int64_t> JobServer::progress() const { return impl_->progress(); }
void JobServer::rank_exited(int seat, Exit exit) { impl_->rank_exited(seat, exit); }

}  // namespace manyrank::sim
