#pragma once

// One physical GPU that all ranks share. docs/gpu.md says what that changes.

#include <cstddef>
#include <mutex>
#include <set>
#include <stdexcept>

namespace manyrank::kernels {
struct Launch;
}

namespace manyrank::sim {

// There is no GPU, or this build cannot use one. The text says which.
class NoGpu : public std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// The seam in front of the CUDA runtime. Thread-safe. Failures throw std::runtime_error.
class Card {
 public:
  using Queue = void*;  // a cudaStream_t

  // The process's, for good. Throws NoGpu.
  static Card& get();
  // Whether MANYRANK_CARD asks for a virtual device in its place.
  static bool is_played();

  virtual ~Card() = default;

  // Null if the card is full.
  virtual std::byte* allocate(std::size_t size) = 0;
  // Waits for all work on the card.
  virtual void free(std::byte* block) = 0;
  // Whether a kernel can use that byte.
  virtual bool reaches(const void* byte) = 0;

  virtual Queue create_queue() = 0;
  virtual void destroy_queue(Queue queue) = 0;
  // What `then` gets from now on waits for what `first` has got so far.
  virtual void order(Queue first, Queue then) = 0;
  virtual void synchronize(Queue queue) = 0;

  // Either side of a copy may be host memory.
  virtual void copy(Queue queue, void* to, const void* from, std::size_t size) = 0;
  virtual void fill(Queue queue, void* to, int value, std::size_t size) = 0;
  virtual void reduce(Queue queue, const kernels::Launch& launch) = 0;

  // Whether the program is capturing a graph on that queue.
  virtual bool is_capturing(Queue /*queue*/) { return false; }
};

// What one job has on the card: its blocks, and the queue on which the engine moves data. That
// queue only ever waits for work that is queued already, so no kernel waits for a rank.
// Thread-safe.
class CardShare {
 public:
  explicit CardShare(Card& card) : card(card), queue(card.create_queue()) {}
  CardShare(const CardShare&) = delete;
  CardShare& operator=(const CardShare&) = delete;
  ~CardShare();

  std::byte* allocate(std::size_t size);
  void free(std::byte* block);
  // Holds the thread until it is done.
  void copy_now(void* to, const void* from, std::size_t size);
  // A queue that lasts as long as this does.
  Card::Queue add_queue();

  Card& card;
  const Card::Queue queue;

 private:
  std::mutex mutex_;
  std::set<std::byte*> blocks_;
  std::set<Card::Queue> queues_;
};

}  // namespace manyrank::sim
