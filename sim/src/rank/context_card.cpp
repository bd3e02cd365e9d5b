// How a context's streams and the engine's queue wait for each other on the GPU.

#include "manyrank/sim/context.h"

namespace manyrank::sim {

Stream Context::stream_of(Card::Queue queue, int device) {
  const Lock lock(mutex_);
  const Stream fresh{device, -1 - std::ssize(adopted_)};
  const Stream stream = adopted_.try_emplace({queue, device}, fresh).first->second;
  streams_[stream].queue = queue;
  return stream;
}

Card::Queue Context::queue_of(Stream stream) {
  std::optional<Card::Queue>& queue = streams_[stream].queue;
  if (!queue) queue = card()->add_queue();
  return *queue;
}

void Context::queue_before_engine(Stream stream) {
  if (card() != nullptr) card()->card.order(queue_of(stream), card()->queue);
}

void Context::queue_after_engine(Stream stream) {
  if (card() != nullptr) card()->card.order(card()->queue, queue_of(stream));
}

void Context::await_engine_queue() const {
  if (card() != nullptr) card()->card.synchronize(card()->queue);
}

void Context::synchronize(Stream stream) {
  synchronize(record(stream));
  if (card() == nullptr) return;
  Lock lock(mutex_);
  Card::Queue queue = queue_of(stream);
  lock.unlock();
  card()->card.synchronize(queue);
}

}  // namespace manyrank::sim
