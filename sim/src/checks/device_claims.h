#pragma once

#include <fmt/format.h>

#include <map>
#include <set>
#include <vector>

#include "manyrank/sim/match.h"

namespace manyrank::sim {

// Finds ranks that allocate on another's device. A device is a rank's once it has a communicator
// there.
class DeviceClaims {
 public:
  using Device = std::pair<int, int>;  // its node, and its index there

  std::vector<Remark> use(ContextId context, Device device, const Site& site) {
    uses_[device].try_emplace(context, site);
    used_[context].insert(device);
    return review(device);
  }

  std::vector<Remark> claim(ContextId context, int rank, Device device) {
    if (!owned_[context].insert(device).second) return {};
    owners_[device] = rank;
    ranks_.try_emplace(context, rank);
    std::vector<Remark> remarks = review(device);
    for (const Device& other : used_[context]) {
      std::ranges::move(review(other), std::back_inserter(remarks));
    }
    return remarks;
  }

  // A finished process holds no memory there, and a restarted job has the devices anew.
  void forget(ContextId context) {
    for (const Device& device : used_[context]) uses_[device].erase(context);
  }

 private:
  std::vector<Remark> review(Device device) {
    std::vector<Remark> remarks;
    if (!owners_.contains(device)) return remarks;
    std::erase_if(uses_[device], [&](const auto& use) {
      const auto& [context, site] = use;
      if (!ranks_.contains(context)) return false;
      if (owned_[context].contains(device)) return true;
      remarks.push_back({FindingKind::foreign_device,
                         " allocates on another rank's device",
                         {{ranks_[context], site,
                           fmt::format("allocates on cuda:{}, the device of rank {}", device.second,
                                       owners_[device])}},
                         "Select the rank's device before anything else, and give torch.load a "
                         "map_location. On a "
                         "GPU, each visitor also takes the memory of a CUDA context.",
                         " allocate on another rank's device"});
      return true;
    });
    return remarks;
  }

  std::map<Device, std::map<ContextId, Site>> uses_;  // not yet judged
  std::map<Device, int> owners_;
  std::map<ContextId, std::set<Device>> used_;
  std::map<ContextId, std::set<Device>> owned_;
  std::map<ContextId, int> ranks_;
};

}  // namespace manyrank::sim
