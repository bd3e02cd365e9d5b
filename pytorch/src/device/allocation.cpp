#include "device/allocation.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/GradMode.h>

#include <array>

#include "device/runtime.h"

namespace manyrank::pytorch {
namespace {

thread_local bool allocations_are_counted = true;

// Exit handlers allocate too, so this has no destructor.
thread_local struct {
  std::array<char, 512> file{};
  int line = 0;
} library_line;

// The thread's last allocation.
thread_local struct {
  std::uint64_t autograd_nodes = 0;
  sim::SiteId site{};
  bool was_activation = false;
} last_allocation;

// Autograd makes an op's node just before the op allocates its results. A custom function or a
// compiled graph is one node with many results, which share a line.
bool is_activation(sim::SiteId site, bool is_in_backward) {
  auto& last = last_allocation;
  const std::uint64_t nodes = at::sequence_number::peek();
  const bool continues = last.was_activation && site == last.site && site != sim::SiteId{};
  const bool is_new = is_in_backward ? nodes != last.autograd_nodes && c10::GradMode::is_enabled()
                                     : nodes != last.autograd_nodes || continues;
  last = {nodes, site, is_new};
  return is_new;
}

// PyTorch reads the variable at the first use of a device, so a script can still set it.
sim::AllocatorSettings& allocator_settings(RankGlobals& globals) {
  if (!globals.allocator_settings) {
    globals.allocator_settings = sim::AllocatorSettings::from_environment();
  }
  return *globals.allocator_settings;
}

}  // namespace

sim::Allocation allocation_on(c10::DeviceIndex device, std::size_t size, sim::SiteId site) {
  sim::Context& context = device_context();
  sim::Allocation allocation{.stream = current_stream(device),
                             .size = size,
                             .site = site != sim::SiteId{} ? site : context.op_site(),
                             .is_in_backward = context.is_in_backward(),
                             .is_counted = allocations_are_counted};
  if (library_line.line != 0)
    allocation.site = context.intern({library_line.file.data(), library_line.line});
  if (is_activation(allocation.site, allocation.is_in_backward)) {
    allocation.role = sim::MemoryRole::activation;
  }
  const std::lock_guard lock(rank_globals().mutex);
  allocation.settings = allocator_settings(rank_globals());
  return allocation;
}

void note_library_line(const sim::Site& line) {
  library_line.line = line.file.size() < library_line.file.size() ? line.line : 0;
  if (library_line.line != 0)
    library_line.file.at(line.file.copy(library_line.file.data(), line.file.size())) = '\0';
}

void change_allocator_settings(std::string_view text) {
  const std::lock_guard lock(rank_globals().mutex);
  allocator_settings(rank_globals()).change(text);
}

bool set_allocations_counted(bool are_counted) {
  return std::exchange(allocations_are_counted, are_counted);
}

}  // namespace manyrank::pytorch
