#pragma once

#include "device/op_arguments.h"
#include "device/op_table.h"

namespace manyrank::pytorch::dry {

// Throws for a common mistake that the op's Meta kernel lets pass. The arguments are on the CPU.
using ArgumentCheck = void (*)(const OpArguments& given);

const OpTable<ArgumentCheck>& argument_checks();

}  // namespace manyrank::pytorch::dry
