#pragma once

#include <functional>
#include <string>
#include <vector>

namespace manyrank::pytorch {

// Gives PyTorch the virtual devices, for good. Runs no op, so ranks can still be forked afterwards.
void install_devices();
// Routes the ops that `define` adds: an extension's CUDA kernels would win over ours.
void route_new_ops(const std::function<void()>& define);

// The ops and arguments that this folder lists by name, but that this torch does not have.
std::vector<std::string> unknown_listed_ops();

// Each takes over one of PyTorch's registration points for DeviceType::CUDA.
void install_guard();
void install_allocators();
void install_hooks();
void install_kernels();

}  // namespace manyrank::pytorch
