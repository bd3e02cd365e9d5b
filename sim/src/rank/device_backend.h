#pragma once

#include <memory>
#include <span>

#include "manyrank/sim/card.h"
#include "manyrank/sim/stream.h"
#include "rank/engine_client.h"

namespace manyrank::sim {

// What differs for a context between devices in host memory and the one card. On the card each
// stream has a queue, and so has the engine, which moves data there after it has replied.
class DeviceBackend {
 public:
  // For host memory if there is no card.
  static std::unique_ptr<DeviceBackend> make(CardShare* card);

  virtual ~DeviceBackend() = default;

  // Needs no lock.
  virtual void poison(std::span<std::byte> bytes) = 0;
  // The program has made this queue for the stream.
  virtual void set_queue(Stream stream, Card::Queue queue) = 0;
  // Data that the engine moves from now on waits for the stream's work so far.
  virtual void order_before_engine(Stream stream) = 0;
  // The stream's work from now on waits for the data that the engine has moved.
  virtual void order_after_engine(Stream stream) = 0;
  // These hold the thread until the data has been moved, and until the stream's work is done.
  virtual void await_engine() = 0;
  virtual void await_stream(Lock& lock, Stream stream) = 0;
};

}  // namespace manyrank::sim
