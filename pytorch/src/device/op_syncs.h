#pragma once

// Which ops make the CPU wait for the GPU, and torch.cuda.set_sync_debug_mode, which shows them.

#include "device/op_arguments.h"
#include "device/op_table.h"

namespace manyrank::pytorch {

// Whether the op waits with these arguments, as the program gave them. It reads no values.
using SyncTest = bool (*)(const OpArguments&);

// An op has one at most. Composites need none: they reach item() or a copy, as they do on a GPU.
const OpTable<SyncTest>& sync_tests();

// Warns or throws if the rank's debug mode asks for it. As in PyTorch, that covers ops and a
// stream's synchronize(), but not a device's or an event's.
void report_sync();

}  // namespace manyrank::pytorch
