#include "distributed/host_channel.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "device/runtime.h"

namespace manyrank::pytorch {
namespace {

constexpr sim::Stream kHostStream{0, std::numeric_limits<std::int64_t>::min()};

}  // namespace

HostChannel::HostChannel(const GroupIdentity& identity, const std::string& purpose)
    : communicator_(job_context(),
                    {.id = identity.id,
                     .rank = identity.rank,
                     .size = identity.size,
                     .name = identity.name,
                     .purpose = purpose,
                     .world = identity.world,
                     .members = identity.members,
                     .shares_device = true},
                    job_context().caller_site()) {}

std::vector<std::string> HostChannel::exchange(const std::string& own,
                                               const std::string& purpose) const {
  // Each rank tells of itself here, so a neighbour's answer would give a wrong layout.
  TORCH_CHECK_NOT_IMPLEMENTED(
      job_context().controls().running_ranks.empty(),
      "manyrank's Horovod and mpi4py need all ranks of a dry run: add --run-ranks all");
  const std::size_t own_size = own.size();
  std::vector<std::size_t> sizes(communicator_.size());
  const std::string told =
      gather({reinterpret_cast<const char*>(&own_size), sizeof(own_size)}, purpose);
  std::memcpy(sizes.data(), told.data(), told.size());

  const std::size_t longest = std::ranges::max(sizes);
  const std::string all = gather(own + std::string(longest - own_size, '\0'), purpose);
  std::vector<std::string> parts;
  parts.reserve(sizes.size());
  for (const std::size_t size : sizes) parts.push_back(all.substr(parts.size() * longest, size));
  return parts;
}

std::string HostChannel::gather(const std::string& own, const std::string& purpose) const {
  std::string all(own.size() * communicator_.size(), '\0');
  if (all.empty()) return all;
  run({.op = fakecomm::Op::all_gather,
       .type = fakecomm::DataType::uint8,
       .count = own.size(),
       .in = {{own.data(), own.size()}},
       .out = {{all.data(), all.size()}},
       .label = purpose});
  return all;
}

void HostChannel::run(fakecomm::Call call) const {
  call.site = job_context().caller_site();
  fakecomm::Group group;
  group.add(communicator_, kHostStream, std::move(call));
  const auto copy = [](void* to, const void* from, std::size_t size) {
    std::memcpy(to, from, size);
  };
  const std::unique_ptr<fakecomm::Staging> staging = group.stage();
  if (!staging) return;
  staging->fetch(copy);
  job_context().synchronize(group.launch());
  staging->land(copy);
}

}  // namespace manyrank::pytorch
