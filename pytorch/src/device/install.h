#pragma once

#include <functional>

namespace manyrank::pytorch {

// Gives PyTorch the virtual devices, for good. Runs no op, so ranks can still be forked afterwards.
void install_devices();
// Routes the ops that `define` adds: an extension's CUDA kernels would win over ours.
void route_new_ops(const std::function<void()>& define);

// Each takes over one of PyTorch's registration points for DeviceType::CUDA.
void install_guard();
void install_allocators();
void install_hooks();
void install_kernels();

}  // namespace manyrank::pytorch
