#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <map>
#include <thread>

#include "hosts.h"
#include "manyrank/fakecomm/network.h"
#include "manyrank/sim/os.h"

namespace manyrank {
namespace {

using namespace std::chrono_literals;

// What ranks get to unwind after a finding, before they are killed.
constexpr auto kGrace = 5s;

[[noreturn]] void be_rank(const sim::JobServer& server, int node, int rank,
                          const Life& live) noexcept {
  sim::os::signal_when_orphaned(SIGKILL);
  const bool passed = live(sim::join_job(server.address(), node, rank), rank);
  (void)std::fflush(nullptr);
  _exit(passed ? 0 : 1);
}

sim::Exit exit_of(int status) {
  if (WIFSIGNALED(status)) return {sim::Exit::Cause::signal, WTERMSIG(status)};
  return {sim::Exit::Cause::status, WEXITSTATUS(status)};
}

}  // namespace

sim::Report run_processes(const sim::ServerOptions& options, const Life& live) {
  sim::JobServer server(options, fakecomm::make_network());
  std::map<pid_t, int> children;
  (void)std::fflush(nullptr);
  for (int rank = 0; rank < options.seats; ++rank) {
    const pid_t child = fork();
    if (child == 0) be_rank(server, rank / options.topology.devices_per_node, rank, live);
    if (child > 0) {
      children[child] = rank;
    } else {
      server.rank_exited(rank, {sim::Exit::Cause::vanished});
    }
  }
  server.start();

  // Each child is asked for by its id, because the program may have others.
  auto deadline = std::chrono::steady_clock::time_point::max();
  for (const int verdict = server.verdict_fd(); !children.empty();
       std::this_thread::sleep_for(1ms)) {
    const auto now = std::chrono::steady_clock::now();
    if (!sim::os::wait_readable({&verdict, 1}, 0).empty())
      deadline = std::min(deadline, now + kGrace);
    std::erase_if(children, [&](const auto& entry) {
      int status = 0;
      if (now > deadline) kill(entry.first, SIGKILL);
      const pid_t ended = waitpid(entry.first, &status, WNOHANG);
      if (ended == 0) return false;
      // The status is lost if the program ignores SIGCHLD, or has reaped the child itself. A rank
      // that ended in order has told the engine so.
      const sim::Exit exit = ended < 0 ? sim::Exit{sim::Exit::Cause::vanished} : exit_of(status);
      if (now <= deadline) server.rank_exited(entry.second, exit);
      return true;
    });
  }
  return server.stop();
}

}  // namespace manyrank
