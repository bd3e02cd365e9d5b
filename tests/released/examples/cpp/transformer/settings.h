#pragma once

#include <c10/core/ScalarType.h>

#include <string>
#include <vector>

#include "manyrank/parallel/mesh.h"
#include "manyrank/parallel/schedule.h"

namespace transformer {

// What the command line says. kUsage explains each.
struct Settings {
  std::string comm = "sim";
  int ranks = 4;
  int pp = 1;
  int tp = 1;
  int zero = 0;
  std::string schedule = "1f1b";
  int microbatches = 2;
  std::string dtype = "float32";
  std::string optimizer = "sgd";
  double clip = 0;
  int steps = 3;
  int seed = 0;
  std::string check;

  // Throws std::invalid_argument, naming the flag.
  static Settings parse(const std::vector<std::string>& words);

  // These two throw for a layout that cannot run.
  [[nodiscard]] std::vector<manyrank::parallel::Dimension> mesh() const;
  [[nodiscard]] manyrank::parallel::Schedule pipeline_schedule() const;

  [[nodiscard]] int layers() const { return std::max(2, pipeline_schedule().stages()); }
  [[nodiscard]] c10::ScalarType stored_type() const;
  [[nodiscard]] c10::ScalarType compute_type() const;
};

inline constexpr const char* kUsage =
    R"(Trains a small transformer on a mesh of pipeline x data x tensor parallelism.

  --comm sim|gloo|nccl   virtual GPUs, or real processes under torchrun, mpirun or srun  [sim]
  --ranks N              how many ranks to simulate  [4]
  --pp N, --tp N         pipeline and tensor parallelism; the rest is data parallelism  [1]
  --zero 0|1|2|3         the stage of ZeRO; 0 is DDP  [0]
  --schedule NAME|FILE   gpipe, 1f1b, interleaved, or a file with a table  [1f1b]
  --microbatches N       of each step  [2]
  --dtype TYPE           float64, float32, bfloat16, or mixed with ZeRO  [float32]
  --optimizer sgd|adam   [sgd]
  --clip NORM            clip the whole model's gradient  [no]
  --steps N, --seed N    [3, 0]
  --check FOLDER         compare with one device; all ranks record in this new folder
)";

}  // namespace transformer
