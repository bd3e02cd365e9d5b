#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "device/graph_draws.h"
#include "device/graph_pool.h"
#include "manyrank/sim/graph.h"

namespace manyrank::pytorch {

// What torch.cuda.CUDAGraph is made of: the context's graph, its memory and its random numbers.
// Its errors are PyTorch's.
class CudaGraph : public std::enable_shared_from_this<CudaGraph> {
 public:
  // The graph that this stream captures, or null.
  static CudaGraph* capturing(sim::Stream stream);
  // False if no stream of the process captures. It is cheap enough for every op.
  static bool may_capture();

  void add_generator(const at::Generator& generator) { generators_.push_back(generator); }
  // These three use the current stream. The graph lives at least until its capture ends.
  void begin_capture(std::shared_ptr<GraphPool> pool);
  void end_capture();
  void replay();

  [[nodiscard]] bool is_captured() const { return graph_ != nullptr; }
  GraphPool& pool() { return *pool_; }
  GraphDraws& draws() { return draws_; }

 private:
  std::shared_ptr<GraphPool> pool_;
  std::vector<at::Generator> generators_;
  GraphDraws draws_;
  std::optional<sim::Stream> capture_stream_;
  std::shared_ptr<sim::Graph> graph_;
};

// Records work on a capturing stream. At each replay, `run` is called with its stream and device as
// the current ones, and must announce its accesses.
void capture_work(sim::Stream stream, std::string what, std::vector<sim::Access> accesses,
                  std::function<void()> run);

}  // namespace manyrank::pytorch
