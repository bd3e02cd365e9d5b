#pragma once

namespace manyrank::pytorch {

// Each takes over one of PyTorch's registration points for DeviceType::CUDA, for good.
void install_guard();
void install_allocators();
void install_hooks();
void install_kernels();

}  // namespace manyrank::pytorch
