// Making communicators: init, split and shrink.

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "comm.h"
#include "family.h"
#include "manyrank/sim/variables.h"

using namespace manyrank::nccl;
using manyrank::fakecomm::Communicator;

namespace {

constexpr std::string_view kIdPrefix = "manyrank ";

struct Config {
  bool blocking = true;
  std::string name;
  bool shares_connections = false;
  int fewest_channels = 1;
  int most_channels = manyrank::fakecomm::Profile::kMaxChannels;
};

// Callers built against another release pass a shorter or a longer struct.
Config read_config(const ncclConfig_t* given, bool blocking_by_default) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  if (given != nullptr) {
    const unsigned int magic = config.magic;
    std::memcpy(&config, given, std::clamp<std::size_t>(given->size, 16, sizeof(config)));
    require(config.magic == magic, "the config was not set up with NCCL_CONFIG_INITIALIZER");
  }
  // A field newer than the caller's release may be its struct's padding.
  if (config.version < NCCL_VERSION(2, 14, 0)) config.blocking = INT_MIN;
  if (config.version < NCCL_VERSION(2, 17, 0))
    config.cgaClusterSize = config.minCTAs = config.maxCTAs = INT_MIN;
  if (config.version < NCCL_VERSION(2, 18, 0)) config.splitShare = INT_MIN;
  if (config.version < NCCL_VERSION(2, 27, 0)) {
    config.commName = nullptr;
    config.collnetEnable = config.shrinkShare = config.nvlsCTAs = INT_MIN;
  }
  if (config.version < NCCL_VERSION(2, 28, 0)) config.nvlinkCentricSched = INT_MIN;

  for (const int flag : {config.blocking, config.splitShare, config.collnetEnable,
                         config.shrinkShare, config.nvlinkCentricSched}) {
    require(flag == INT_MIN || flag == 0 || flag == 1, "a flag of the config is {}, not 0 or 1",
            flag);
  }
  for (const int count : {config.minCTAs, config.maxCTAs, config.nvlsCTAs}) {
    require(count == INT_MIN || count > 0, "a CTA count of the config is {}", count);
  }
  require(config.cgaClusterSize == INT_MIN || config.cgaClusterSize >= 0,
          "cgaClusterSize is negative");
  const bool may_lack_max = config.maxCTAs == INT_MIN && session().profile().version >= 23200;
  require(may_lack_max || config.minCTAs <= config.maxCTAs,
          "minCTAs needs a maxCTAs that is no smaller");

  Config result{config.blocking == INT_MIN ? blocking_by_default : config.blocking == 1};
  if (const char* const forced = std::getenv("NCCL_COMM_BLOCKING"))
    result.blocking = *forced != '0';
  const auto is_on = [](const char* name) { return manyrank::sim::Variables().text(name) == "1"; };
  result.shares_connections = config.splitShare == 1 || config.shrinkShare == 1 ||
                              is_on("NCCL_COMM_SPLIT_SHARE_RESOURCES") ||
                              is_on("NCCL_COMM_SHRINK_SHARE_RESOURCES");
  const auto holds = [](int count, const char* overriding) {
    return count != INT_MIN && !manyrank::sim::Variables().text(overriding);
  };
  if (holds(config.minCTAs, "NCCL_MIN_CTAS")) {
    result.fewest_channels = std::min(config.minCTAs, result.most_channels);
  }
  if (holds(config.maxCTAs, "NCCL_MAX_CTAS")) result.most_channels = config.maxCTAs;
  if (config.commName != nullptr) result.name = fmt::format("communicator '{}'", config.commName);
  return result;
}

std::string fresh_id() {
  std::random_device random;
  return fmt::format("{}{:08x}{:08x} {}", kIdPrefix, random(), random(),
                     manyrank::dropin::job_address());
}

std::string read_id(const ncclUniqueId& given) {
  std::string id(given.internal, strnlen(given.internal, sizeof(given.internal)));
  require(id.starts_with(kIdPrefix), "the id did not come from ncclGetUniqueId");
  session();
  const std::string job = id.substr(id.rfind(' ') + 1);
  if (!job.empty() && job != manyrank::dropin::job_address()) {
    throw Error(ncclInvalidUsage,
                "the id is of another manyrank job: start the launcher with `manyrank exec`");
  }
  return id;
}

ncclResult_t open(ncclComm_t* handle, std::string id, int rank, int size, int device,
                  const Config& config, const char* purpose, const Comm* parent = nullptr) {
  const auto comm = std::make_shared<Comm>();
  comm->invitation = {std::move(id), rank, size, device, config.name, purpose};
  comm->invitation.job_rank = parent != nullptr ? Families::get().add_child(comm->invitation)
                                                : Families::get().add_root(comm->invitation);
  comm->invitation.profile = session().profile();
  int& channels = comm->invitation.profile.channels;
  channels = std::max(std::min(channels, config.most_channels), config.fewest_channels);
  comm->blocking = config.blocking;
  comm->shares_connections =
      config.shares_connections || (parent != nullptr && parent->shares_connections);
  if (!OpenGroup::get().is_open()) Caller::current().count_as_active();

  OpenGroup::Creation creation{[comm, site = session().site()] {
    comm->forming = Communicator::begin_open(session().context(), comm->invitation, site);
  }};
  if (config.blocking) creation.finish = [comm] { comm->finish_forming(); };
  // The handle stays valid, since some programs abort it and others drop it.
  creation.fail = [comm] {
    if (comm->formed) return;
    comm->forming.reset();
    comm->leave_family();
  };
  *handle = static_cast<ncclComm_t>(session().parts.get<Comms>().add(comm));
  return OpenGroup::get().add(std::move(creation));
}

ncclResult_t init(ncclComm_t* handle, int size, const ncclUniqueId& id, int rank,
                  const ncclConfig_t* config) {
  output(handle) = nullptr;
  require(size >= 1 && rank >= 0 && rank < size, "rank {} is not in a communicator of {}", rank,
          size);
  return open(handle, read_id(id), rank, size, Caller::current().device, read_config(config, true),
              "ncclCommInitRank");
}

}  // namespace

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return guarded_alone(__func__, [&] {
    output(id) = {};
    fresh_id().copy(id->internal, sizeof(id->internal) - 1);
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank) {
  return guarded(__func__, [&] { return init(comm, ranks, id, rank, nullptr); });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return guarded(__func__, [&] { return init(comm, ranks, id, rank, config); });
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int ranks, int rank, int id_count,
                                      ncclUniqueId* ids, ncclConfig_t* config) {
  return guarded(__func__, [&] {
    require(ids != nullptr && id_count >= 1 && id_count <= ranks, "there must be from 1 to {} ids",
            ranks);
    return init(comm, ranks, ids[0], rank, config);
  });
}

ncclResult_t ncclCommInitAll(ncclComm_t* comms, int count, const int* devices) {
  return guarded(__func__, [&] {
    require(comms != nullptr && count >= 0, "the list is null, or the count is negative");
    std::set<int> seen;
    const auto device_of = [&](int rank) { return devices != nullptr ? devices[rank] : rank; };
    for (int rank = 0; rank < count; ++rank) {
      require(session().has_device(device_of(rank)), "there is no device {}", device_of(rank));
      if (!seen.insert(device_of(rank)).second) {
        throw Error(ncclInvalidUsage, fmt::format("device {} is named twice", device_of(rank)));
      }
    }
    const std::string id = fresh_id();
    OpenGroup::get().start();
    for (int rank = 0; rank < count; ++rank) {
      open(&comms[rank], id, rank, count, device_of(rank), {}, "ncclCommInitAll");
    }
    return OpenGroup::get().end();
  });
}

// This blocks even on a non-blocking parent, which NCCL is also free to do.
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* child,
                           ncclConfig_t* config) {
  return guarded(__func__, [&] {
    const auto parent = Comm::of(comm);
    output(child) = nullptr;
    const Communicator communicator = parent->ready();
    const Config chosen = read_config(config, parent->blocking);
    const auto made = std::make_shared<Comm>(Comm{parent->invitation, chosen.blocking});
    made->shares_connections = chosen.shares_connections || parent->shares_connections;
    made->invitation.id += fmt::format("/split {} {}", ++parent->children, color);
    const std::string name =
        chosen.name.empty() ? fmt::format("the communicator of color {}", color) : chosen.name;
    Caller::current().count_as_active();

    const auto begin = [=, site = session().site()] {
      made->forming = communicator.begin_split(color, key, name, site);
    };
    const auto finish = [made, child] {
      made->finish_forming();
      if (!made->formed) return;
      Families::get().add_child(made->invitation);
      *child = static_cast<ncclComm_t>(session().parts.get<Comms>().add(made));
    };
    return OpenGroup::get().add({begin, finish});
  });
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int* excluded, int count, ncclComm_t* child,
                            ncclConfig_t* config, int flags) {
  return guarded(__func__, [&] {
    const auto parent = Comm::of(comm);
    output(child) = nullptr;
    const Communicator& communicator = parent->ready();
    require(excluded != nullptr && count > 0, "the list of excluded ranks is null or empty");
    const std::span gone(excluded, count);
    std::ranges::sort(gone);
    require(gone.front() >= 0 && gone.back() < communicator.size() &&
                std::ranges::adjacent_find(gone) == gone.end(),
            "an excluded rank is out of range, or is named twice");
    require(!std::ranges::binary_search(gone, communicator.rank()), "a rank cannot exclude itself");
    const Config chosen = read_config(config, parent->blocking);
    if ((flags & NCCL_SHRINK_ABORT) != 0) communicator.revoke();

    // Only the survivors call, so those of one list must all have shrunk by it equally often.
    const std::string list = fmt::format("{}", fmt::join(gone, ","));
    const auto before = std::ranges::lower_bound(gone, communicator.rank()) - gone.begin();
    return open(
        child, fmt::format("{}/shrink {} {}", parent->invitation.id, list, ++parent->shrinks[list]),
        communicator.rank() - static_cast<int>(before), communicator.size() - count,
        communicator.device(), chosen, "ncclCommShrink", parent.get());
  });
}
