// All ranks go through the schedule's ticks. After each they begin its transfers, the receives too,
// in the order of the senders. With one order for all, the schedule's own transfers cannot
// deadlock, even where a send waits for its receive. Calls that the stages make still can.

#include "manyrank/parallel/pipeline.h"

#include <ATen/ops/empty.h>

#include "require.h"

namespace manyrank::parallel {

// The state of one step.
class Pipeline::Run {
 public:
  explicit Run(const Pipeline& pipeline) : pipeline_(pipeline), schedule_(pipeline.schedule_) {}

  at::Tensor to_the_end() {
    const int self = pipeline_.group_.rank();
    for (const Schedule::Tick& tick : schedule_.ticks()) {
      const std::optional<Action>& own = tick[self];
      const at::Tensor result = own ? compute(*own) : at::Tensor();
      send_.wait();
      for (int rank = 0; rank < schedule_.ranks(); ++rank) {
        if (const std::optional<Action>& action = tick[rank]) pass_on(*action, rank, result);
      }
    }
    send_.wait();
    return loss_;
  }

 private:
  struct Arrival {
    at::Tensor tensor;
    Pending transfer;
  };
  // What a forward pass leaves for its backward pass. The output holds the graph.
  struct Saved {
    at::Tensor input;
    at::Tensor output;
  };

  at::Tensor compute(Action action) {
    at::Tensor given;
    if (auto arrival = inbox_.extract(action)) {
      arrival.mapped().transfer.wait();
      given = arrival.mapped().tensor;
    }
    return action.pass == Action::Pass::forward ? forward(action, given) : backward(action, given);
  }

  at::Tensor forward(Action action, const at::Tensor& input) {
    if (input.defined()) input.requires_grad_();
    at::Tensor output = pipeline_.stages_.at(action.stage)(input, action.microbatch);
    if (schedule_.consumer_of(action)) {
      const Boundary& boundary = pipeline_.boundary_;
      require(output.sizes() == c10::IntArrayRef(boundary.shape) &&
                  output.dtype() == boundary.options.dtype(),
              "action ", to_string(action), " gave ", output.dtype(), " ", output.sizes(),
              ", but the pipeline's boundary is ", boundary.options.dtype(), " ",
              c10::IntArrayRef(boundary.shape));
    } else {
      require(output.numel() == 1, "action ", to_string(action), " gave ", output.sizes(),
              ", not a loss");
      output = output.div(schedule_.microbatches());
      loss_ = loss_.defined() ? loss_.add(output.detach()) : output.detach();
    }
    saved_[{action.stage, action.microbatch}] = {input, output};
    return output.detach();
  }

  at::Tensor backward(Action action, const at::Tensor& gradient) {
    const Saved saved = std::move(saved_.extract({action.stage, action.microbatch}).mapped());
    if (saved.output.requires_grad()) saved.output.backward(gradient);
    if (!saved.input.defined()) return {};
    return saved.input.grad().defined() ? saved.input.grad()
                                        : saved.input.new_zeros(saved.input.sizes());
  }

  void pass_on(Action action, int from, const at::Tensor& own_result) {
    const std::optional<Action> consumer = schedule_.consumer_of(action);
    if (!consumer) return;
    const Group& group = pipeline_.group_;
    const int to = schedule_.rank_of(consumer->stage);
    if (from == group.rank() && to == from) {
      inbox_[*consumer] = {own_result};
    } else if (from == group.rank()) {
      send_ = group.send(own_result.contiguous(), to);
    } else if (to == group.rank()) {
      const at::Tensor buffer = at::empty(pipeline_.boundary_.shape, pipeline_.boundary_.options);
      inbox_[*consumer] = {buffer, group.receive(buffer, from)};
    }
  }

  const Pipeline& pipeline_;
  const Schedule& schedule_;
  std::map<Action, Arrival> inbox_;
  std::map<std::pair<int, int>, Saved> saved_;  // by stage and micro-batch
  Pending send_;
  at::Tensor loss_;
};

Pipeline::Pipeline(Group group, Schedule schedule, std::map<int, Stage> stages, Boundary boundary)
    : group_(std::move(group)),
      schedule_(std::move(schedule)),
      stages_(std::move(stages)),
      boundary_(std::move(boundary)) {
  require(schedule_.ranks() == group_.size(), "the schedule is for ", schedule_.ranks(),
          " ranks, but the pipeline has ", group_.size());
  for (int stage = 0; stage < schedule_.stages(); ++stage) {
    require(schedule_.rank_of(stage) != group_.rank() || stages_.contains(stage),
            "the schedule has rank ", group_.rank(), " run stage ", stage,
            ", which it was not given");
  }
  for (const auto& [stage, function] : stages_) {
    require(stage >= 0 && stage < schedule_.stages() && schedule_.rank_of(stage) == group_.rank(),
            "rank ", group_.rank(), " was given stage ", stage,
            ", which the schedule does not have it run");
  }
}

at::Tensor Pipeline::step() const { return Run(*this).to_the_end(); }

}  // namespace manyrank::parallel
