#pragma once

// On a card, a call's buffers pass through host memory, where the engine can reach them. Its inputs
// are fetched when it is made. Its results are copied back when the program first waits for
// them in any way, and the host is held until then: a GPU's stream cannot wait for another rank.

#include <c10/core/Stream.h>

#include <list>
#include <memory>
#include <mutex>

#include "distributed/work.h"

namespace manyrank::pytorch {

// The calling thread's current stream on the card.
c10::Stream card_stream();

// The process's calls whose results are on their way. Without a card there are none. Thread-safe.
class PendingCopyBacks {
 public:
  using Works = std::vector<c10::intrusive_ptr<NcclWork>>;

  static PendingCopyBacks& get();

  // The card must have finished with the group's buffers.
  void launch(fakecomm::Group group, const Works& works);
  // These hold the thread.
  void finish_before(const sim::Event& event);
  void finish_all();

 private:
  struct StagedCall {
    std::unique_ptr<fakecomm::Staging> staging;
    sim::Event end;
    Works works;  // they keep the tensors alive
    std::once_flag has_finished;
  };
  using StagedCalls = std::list<std::shared_ptr<StagedCall>>;

  void finish_if(const std::function<bool(const StagedCall&)>& is_due);
  void forget_finished_sends();

  std::mutex mutex_;  // never held while the thread is, nor while a tensor is freed
  StagedCalls with_output_;
  StagedCalls sends_;  // with nothing to copy back
};

}  // namespace manyrank::pytorch
