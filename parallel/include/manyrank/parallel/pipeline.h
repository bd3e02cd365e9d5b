#pragma once

#include <functional>
#include <map>

#include "manyrank/parallel/group.h"
#include "manyrank/parallel/schedule.h"

namespace manyrank::parallel {

// Runs any schedule. Each rank of the group runs its row.
class Pipeline {
 public:
  // One micro-batch through one stage. The first stage gets an undefined tensor, and fetches its
  // own input. The last returns the micro-batch's loss.
  using Stage = std::function<at::Tensor(const at::Tensor& input, int microbatch)>;

  // What passes from each stage to the next.
  struct Boundary {
    std::vector<std::int64_t> shape;
    at::TensorOptions options;
  };

  // `stages` are this rank's, by number. Throws std::invalid_argument if they, or the group's size,
  // are not the schedule's.
  Pipeline(Group group, Schedule schedule, std::map<int, Stage> stages, Boundary boundary);

  // Forward and backward for the mean of the micro-batches' losses. Returns that mean on the last
  // stage's rank, and an undefined tensor on the others.
  at::Tensor step() const;  // NOLINT(modernize-use-nodiscard)

 private:
  class Run;

  Group group_;
  Schedule schedule_;
  std::map<int, Stage> stages_;
  Boundary boundary_;
};

}  // namespace manyrank::parallel
