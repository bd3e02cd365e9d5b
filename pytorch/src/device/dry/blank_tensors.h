#pragma once

// Scripts build their models on the CPU and then move them, so a dry run must not initialise large
// tensors there either. Such a tensor is blank: it reads as zeros, and takes no RAM.

#include "device/dry/contents.h"

namespace manyrank::pytorch::dry {

// Whether it is a large one on the CPU, which fills a storage of its own.
bool can_be_blank(const at::Tensor& tensor);

// From now on, random fills leave large CPU tensors of floats blank. So do copies and scalings of
// blank ones. This cannot be undone.
void leave_cpu_tensors_blank();

// Takes the place of a copy from a tensor that was not computed.
void fill_on_cpu(const at::Tensor& tensor, const Contents& contents);

}  // namespace manyrank::pytorch::dry
