#include <unistd.h>

#include <condition_variable>
#include <cstdlib>
#include <map>
#include <mutex>

#include "hosts/channel.h"
#include "manyrank/sim/job_server.h"
#include "manyrank/sim/test_runner.h"

namespace manyrank::sim {
namespace {

constexpr int kMomentMilliseconds = 100;
constexpr const char* kJobGone = "the manyrank job that this process belongs to has ended";

// Waits a moment for data. Throws if the server is gone.
void fill(Channel& channel) {
  const int fd = channel.fd();
  if (!os::wait_readable({&fd, 1}, kMomentMilliseconds).empty() && !channel.fill()) {
    throw JobAborted(kJobGone);
  }
}

class SocketLink final : public Link {
 public:
  SocketLink(Channel channel, os::Mapping ledger)
      : channel_(std::move(channel)), ledger_(std::move(ledger)) {}

  // If the server is gone, the next collect() says so.
  void post(Request request) override {
    const std::lock_guard lock(send_mutex_);
    channel_.send(request);
  }

  // One waiting thread at a time reads the socket, for all of them.
  std::optional<Reply> collect(WaitId id) override {
    std::unique_lock lock(mutex_);
    if (!replies_.contains(id)) {
      if (reading_) {
        arrived_.wait_for(lock, std::chrono::milliseconds(kMomentMilliseconds));
      } else {
        read(lock);
      }
    }
    auto found = replies_.extract(id);
    if (found.empty()) return std::nullopt;
    return std::move(found.mapped());
  }

 private:
  void read(std::unique_lock<std::mutex>& lock) {
    reading_ = true;
    lock.unlock();
    std::exception_ptr failure;
    try {
      fill(channel_);
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    reading_ = false;
    arrived_.notify_all();
    bool got_any = false;
    while (auto reply = channel_.next<Reply>()) {
      const WaitId id = reply->id;
      replies_.emplace(id, std::move(*reply));
      got_any = true;
    }
    if (failure && !got_any) std::rethrow_exception(failure);
  }

  Channel channel_;
  os::Mapping ledger_;  // the DeviceMemory counts in it
  std::mutex send_mutex_;
  std::mutex mutex_;
  std::condition_variable arrived_;
  bool reading_ = false;
  std::map<WaitId, Reply> replies_;
};

// The name of torchrun's attempt, if another may follow.
std::optional<std::string> restartable_attempt() {
  const char* const run = std::getenv("TORCHELASTIC_RUN_ID");
  const char* const count = std::getenv("TORCHELASTIC_RESTART_COUNT");
  const char* const most = std::getenv("TORCHELASTIC_MAX_RESTARTS");
  if (run == nullptr || count == nullptr || most == nullptr) return std::nullopt;
  if (std::strtol(count, nullptr, 10) >= std::strtol(most, nullptr, 10)) return std::nullopt;
  return std::string(run) + " " + count;
}

Ledger ledger_at(std::byte* memory, std::size_t first, std::size_t count) {
  return {reinterpret_cast<std::atomic<std::int64_t>*>(memory) + first, count};
}

Channel connect_to_job(const std::string& address) {
  os::Fd socket = os::connect_local(address);
  if (!socket) throw JobAborted(kJobGone);
  return Channel(std::move(socket));
}

void report_as_outsider(const std::string& address, Fail failure) {
  Channel channel = connect_to_job(address);
  // Only the ledger of a heap, since a whole one may be what this process could not get.
  channel.send(Hello{.heap_size = kStackOffset, .process = getpid()},
               os::shared_memory(kStackOffset));
  while (!channel.next<Welcome>()) fill(channel);
  channel.send(Request(BeginExit{}));
  channel.send(Request(std::move(failure)));
  channel.send(Request(Await{}));
  while (!channel.next<Reply>()) fill(channel);
}

}  // namespace

void report_internal_error(const std::string& address, std::string error, std::string traceback) {
  report_as_outsider(address, {.kind = FindingKind::internal_error,
                               .error = std::move(error),
                               .traceback = std::move(traceback)});
}

void report_invalid_launch(const std::string& address, std::string message, Site site,
                           bool is_warning) {
  report_as_outsider(address, {.kind = FindingKind::invalid_launch,
                               .error = std::move(message),
                               .site = std::move(site),
                               .is_warning = is_warning});
}

Membership join_job(const std::string& address, int node, std::optional<int> seat) {
  Channel channel = connect_to_job(address);

  os::Fd heap_file = os::shared_memory(kHeapReservation);
  os::Mapping pages = os::Mapping::up_to(heap_file, kHeapReservation);
  channel.send(Hello{node, seat.value_or(-1), address_of(pages.data()), pages.size(), getpid()},
               heap_file);
  std::optional<Welcome> welcome;
  while (!(welcome = channel.next<Welcome>())) fill(channel);

  if (auto attempt = restartable_attempt()) channel.send(Request(Restartable{std::move(*attempt)}));

  os::seek(heap_file, kStackOffset);
  const Topology topology = welcome->topology;
  const std::size_t devices = topology.devices_per_node;
  os::Mapping ledger(channel.take_attachment(), topology.devices() * sizeof(std::int64_t));
  const Ledger node_row = ledger_at(ledger.data(), node * devices, devices);
  const Ledger own_row = ledger_at(pages.data(), 0, devices);
  auto* const counters = reinterpret_cast<SharedCounters*>(pages.data() + kCountersOffset);
  return {
      std::make_unique<SocketLink>(std::move(channel), std::move(ledger)),
      topology,
      node,
      DeviceMemory(std::make_shared<Heap>(std::move(pages), kHeapHeader, welcome->controls.dry_run),
                   topology, node_row, own_row),
      welcome->controls,
      std::move(heap_file),
      counters};
}

class TestRunner::Impl {
 public:
  explicit Impl(const std::string& address) : channel_(connect_to_job(address)) {
    channel_.send(Hello{.seat = Hello::kTestRunner, .process = getpid()});
  }

  std::string ask(const TestRequest& request) {
    channel_.send(request);
    std::optional<std::string> answer;
    while (!(answer = channel_.next<std::string>())) fill(channel_);
    return *answer;
  }

 private:
  Channel channel_;
};

TestRunner::TestRunner(const std::string& address) : impl_(std::make_unique<Impl>(address)) {
  begin("", {});
}

TestRunner::~TestRunner() = default;

void TestRunner::begin(std::string id, std::vector<std::string> excused) {
  impl_->ask(BeginTest{std::move(id), std::move(excused)});
}

void TestRunner::fail(Site site, std::string error) {
  impl_->ask(FailTest{std::move(site), std::move(error)});
}

std::string TestRunner::report() { return impl_->ask(ReportTest{}); }

}  // namespace manyrank::sim
