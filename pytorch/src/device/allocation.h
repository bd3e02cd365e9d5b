#pragma once

// What the context is told of each block that the calling thread allocates.

#include <c10/core/Device.h>

#include <string_view>

#include "manyrank/sim/allocation.h"

namespace manyrank::pytorch {

// On the device's current stream. Without `site`, that is the caller's line.
sim::Allocation allocation_on(c10::DeviceIndex device, std::size_t size, sim::SiteId site = {});

// Call whenever the thread's line is looked up, with the line of a library that it has called, if
// any. A block is put down to that one, since a trainer's whole work is one line of its user's.
void note_library_line(const sim::Site& line);

// As torch.cuda.memory._set_allocator_settings. Throws std::invalid_argument.
void change_allocator_settings(std::string_view text);

// While this is off, the thread's new blocks take no room on their device. Returns the old setting.
bool set_allocations_counted(bool are_counted);

}  // namespace manyrank::pytorch
