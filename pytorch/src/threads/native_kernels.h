#pragma once

namespace manyrank::pytorch {

// For a program without Python: the ops whose composites reach CUDA code, or the CPU's generator.
void install_native_kernels();

}  // namespace manyrank::pytorch
