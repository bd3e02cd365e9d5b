#include "hosts.h"

#include <algorithm>

namespace manyrank::test {

Rank::Rank(sim::Context& context, int index, int size, const Profile& profile)
    : context(context),
      index(index),
      size(size),
      stream{index, 0},
      world(context,
            {.id = "world", .rank = index, .size = size, .device = index, .profile = profile}) {}

std::span<float> Rank::floats(const Floats& values) {
  auto* const memory =
      reinterpret_cast<float*>(context.allocate(index, values.size() * sizeof(float)));
  std::ranges::copy(values, memory);
  return {memory, values.size()};
}

std::vector<fakecomm::Communicator> Rank::two_connected() const {
  const std::vector both{world, world.split(0, 0).value()};
  for (const fakecomm::Communicator& one : both) one.run(stream, {.op = Op::barrier});
  context.synchronize(stream);
  return both;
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

sim::Report run_ranks(Hosting hosting, int ranks, const std::function<void(Rank&)>& body,
                      const Profile& profile) {
  return run_in_test({.ranks = ranks, .host = hosting.host, .on = hosting.on},
                     [&](manyrank::Rank& outer) {
                       Rank rank(outer.context(), outer.index(), ranks, profile);
                       body(rank);
                     });
}

Hosting emulated_gpu() {
  setenv("MANYRANK_CARD", "virtual", 1);
  return {Host::threads, On::gpu};
}

std::vector<Hosting> all_hosts() {
#ifdef __SANITIZE_THREAD__  // it follows neither fibers nor a fork
  return {Host::threads};
#else
  return {Host::threads, Host::fibers, Host::processes};
#endif
}

std::string host_name(const testing::TestParamInfo<Hosting>& test) {
  return std::array{"threads", "fibers", "processes"}.at(static_cast<std::size_t>(test.param.host));
}

}  // namespace manyrank::test

// Fibers share their thread's record of returned frames, so it cannot be trusted.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" const char* __asan_default_options() { return "detect_stack_use_after_return=0"; }
