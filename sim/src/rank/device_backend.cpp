#include "rank/device_backend.h"

#include <map>

namespace manyrank::sim {
namespace {

// Ops run at once, and the engine has moved the data when it replies. So there is nothing to order.
class HostMemoryBackend final : public DeviceBackend {
 public:
  void poison(std::span<std::byte> bytes) override { sim::poison(bytes); }
  void set_queue(Stream /*stream*/, Card::Queue /*queue*/) override {}
  void order_before_engine(Stream /*stream*/) override {}
  void order_after_engine(Stream /*stream*/) override {}
  void await_engine() override {}
  void await_stream(Lock& /*lock*/, Stream /*stream*/) override {}
};

class CardBackend final : public DeviceBackend {
 public:
  explicit CardBackend(CardShare& share) : share_(share), card_(share.card) {}

  void poison(std::span<std::byte> bytes) override {
    card_.fill(share_.queue, bytes.data(), 0xFF, bytes.size());
    await_engine();
  }
  void set_queue(Stream stream, Card::Queue queue) override { queues_[stream] = queue; }
  void order_before_engine(Stream stream) override { card_.order(queue_of(stream), share_.queue); }
  void order_after_engine(Stream stream) override { card_.order(share_.queue, queue_of(stream)); }
  void await_engine() override { card_.synchronize(share_.queue); }
  void await_stream(Lock& lock, Stream stream) override {
    Card::Queue queue = queue_of(stream);
    lock.unlock();
    card_.synchronize(queue);
    lock.lock();
  }

 private:
  Card::Queue queue_of(Stream stream) {
    if (!queues_.contains(stream)) set_queue(stream, share_.add_queue());
    return queues_[stream];
  }

  CardShare& share_;
  Card& card_;
  std::map<Stream, Card::Queue> queues_;
};

}  // namespace

std::unique_ptr<DeviceBackend> DeviceBackend::make(CardShare* card) {
  if (card != nullptr) return std::make_unique<CardBackend>(*card);
  return std::make_unique<HostMemoryBackend>();
}

}  // namespace manyrank::sim
