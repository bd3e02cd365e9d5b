#pragma once

#include "manyrank/parallel/mesh.h"
#include "manyrank/tensor_recorder.h"
#include "settings.h"

namespace transformer {

// One rank's part. Returns the loss of each step on the rank that holds the first copy of the last
// stage, and nothing on the others. `recorder` may be null.
std::vector<double> train(const Settings& settings, const manyrank::parallel::World& world,
                          manyrank::parity::TensorRecorder* recorder);

// The same training as a plain loop over whole batches, with nothing of manyrank::parallel.
void train_alone(const Settings& settings, at::Device device,
                 manyrank::parity::TensorRecorder& recorder);

}  // namespace transformer
