// Finds ranks that allocate on another's device. A device is a rank's once it has a communicator
// there.

#include <fmt/format.h>

#include <map>
#include <set>

#include "checks/check.h"

namespace manyrank::sim {
namespace {

class ForeignDeviceCheck final : public Check {
 public:
  using Check::Check;

  void on(const event::DeviceUsed& event) override {
    const Device device{event.use.node, event.use.device};
    uses_[device].try_emplace(event.context, event.use.site);
    used_[event.context].insert(device);
    review(device);
  }

  void on(const event::DeviceClaimed& event) override {
    const Device device{event.node, event.device};
    if (!owned_[event.context].insert(device).second) return;
    owners_[device] = event.rank;
    ranks_.try_emplace(event.context, event.rank);
    review(device);
    for (const Device& other : used_[event.context]) review(other);
  }

  // A finished process holds no memory there, and a restarted job has the devices anew.
  void on(const event::Exited& event) override {
    if (job_.contexts.is_launched(event.context)) return;
    for (const Device& device : used_[event.context]) uses_[device].erase(event.context);
  }

 private:
  using Device = std::pair<int, int>;  // its node, and its index there

  // A use can be judged once both the device's owner and the user's rank are known.
  void review(Device device) {
    if (!owners_.contains(device)) return;
    std::erase_if(uses_[device], [&](const auto& use) {
      const auto& [context, site] = use;
      if (!ranks_.contains(context)) return false;
      if (!owned_[context].contains(device)) warn(context, site, device);
      return true;
    });
  }

  void warn(ContextId context, SiteId site, Device device) {
    findings().classify(
        {FindingKind::foreign_device,
         " allocates on another rank's device",
         {{ranks_[context], job_.contexts.site(context, site),
           fmt::format("allocates on cuda:{}, the device of rank {}", device.second,
                       owners_[device])}},
         "Select the rank's device before anything else, and give torch.load a map_location. On a "
         "GPU, each visitor also takes the memory of a CUDA context.",
         " allocate on another rank's device"},
        Severity::warning);
  }

  std::map<Device, std::map<ContextId, SiteId>> uses_;  // not yet judged
  std::map<Device, int> owners_;
  std::map<ContextId, std::set<Device>> used_;
  std::map<ContextId, std::set<Device>> owned_;
  std::map<ContextId, int> ranks_;
};

}  // namespace

std::unique_ptr<Check> make_foreign_device_check(const CheckSetup& setup) {
  return std::make_unique<ForeignDeviceCheck>(setup);
}

}  // namespace manyrank::sim
