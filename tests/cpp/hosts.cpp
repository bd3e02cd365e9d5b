#include "hosts.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <map>

#include "manyrank/fakecomm/network.h"
#include "manyrank/sim/job_server.h"
#include "manyrank/sim/thread_job.h"

namespace manyrank::test {
namespace {

sim::Report run_processes(const sim::Topology& topology, const sim::RankBody& body) {
  const int ranks = topology.devices();
  sim::JobServer server({.topology = topology, .seats = ranks}, fakecomm::make_network());
  std::map<pid_t, int> children;
  (void)std::fflush(nullptr);
  for (int rank = 0; rank < ranks; ++rank) {
    const pid_t child = fork();
    if (child == 0) {
      sim::Context context(sim::join_job(server.address(), 0, rank),
                           std::make_shared<sim::Embedding>());
      const bool passed = sim::run_rank(context, rank, body) && !testing::Test::HasFailure();
      (void)std::fflush(nullptr);
      _exit(passed ? 0 : 1);
    }
    children[child] = rank;
  }
  server.start();
  for (int left = ranks; left > 0; --left) {
    int status = 0;
    const int rank = children.at(wait(&status));
    server.rank_exited(rank, WIFSIGNALED(status)
                                 ? sim::Exit{sim::Exit::Cause::signal, WTERMSIG(status)}
                                 : sim::Exit{sim::Exit::Cause::status, WEXITSTATUS(status)});
  }
  return server.stop();
}

}  // namespace

Rank::Rank(sim::Context& context, int index, int size)
    : context(context),
      index(index),
      size(size),
      stream{index, 0},
      world(context, {"world", index, size, index}) {}

std::span<float> Rank::floats(const Floats& values) {
  auto* const memory =
      reinterpret_cast<float*>(context.allocate(index, values.size() * sizeof(float)));
  std::ranges::copy(values, memory);
  return {memory, values.size()};
}

Floats Rank::read(std::span<const float> memory) {
  context.synchronize(stream);
  return {memory.begin(), memory.end()};
}

Call Rank::call(Op op, std::span<const float> in, std::span<float> out, int peer,
                std::source_location where) {
  std::size_t count = std::min(in.size(), out.size());
  if (count == 0) count = std::max(in.size(), out.size());
  if (op == Op::all_to_all) count /= size;
  return {.op = op,
          .type = fakecomm::DataType::float32,
          .count = count,
          .in = {{in.data(), in.size()}},
          .out = {{out.data(), out.size()}},
          .peer = peer,
          .site = context.intern({where.file_name(), static_cast<int>(where.line())})};
}

sim::Report run_ranks(Host host, int ranks, const std::function<void(Rank&)>& body) {
  const sim::Topology topology = sim::Topology::for_ranks(ranks, 1);
  const sim::RankBody live = [&](sim::Context& context, int index) {
    Rank rank(context, index, ranks);
    body(rank);
  };
  return host == Host::threads ? sim::run_threads(topology, fakecomm::make_network(), live)
                               : run_processes(topology, live);
}

}  // namespace manyrank::test
