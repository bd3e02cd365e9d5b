#include <cxxabi.h>

#include <boost/context/protected_fixedsize_stack.hpp>
#include <boost/fiber/context.hpp>
#include <boost/fiber/fiber.hpp>
#include <boost/fiber/operations.hpp>
#include <cstring>
#include <thread>

#include "hosts.h"
#include "manyrank/dropin/session.h"

// AddressSanitizer's, if the program has it.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {
[[gnu::weak]] void __sanitizer_start_switch_fiber(void** save, const void* bottom,
                                                  std::size_t size);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void* save, const void** bottom,
                                                   std::size_t* size);
[[gnu::weak]] void __asan_unpoison_memory_region(const volatile void* begin, std::size_t size);
}
// NOLINTEND(bugprone-reserved-identifier)

namespace manyrank {
namespace {

// Only the pages that a rank touches take memory.
constexpr std::size_t kStackBytes = std::size_t{1} << 20U;

struct Stack {
  const void* bottom = nullptr;
  std::size_t size = 0;

  // Tells the sanitizer that the thread now runs on this stack. Returns the last one.
  Stack announce() const {  // NOLINT(modernize-use-nodiscard)
    Stack last;
    if (__sanitizer_start_switch_fiber == nullptr) return last;
    void* save = nullptr;
    __sanitizer_start_switch_fiber(&save, bottom, size);
    __sanitizer_finish_switch_fiber(save, &last.bottom, &last.size);
    return last;
  }
};

// Notes where the stack lies.
struct StackAllocator {
  Stack* stack;
  boost::context::protected_fixedsize_stack pages{kStackBytes};

  boost::context::stack_context allocate() {
    const auto made = pages.allocate();
    *stack = {static_cast<const char*>(made.sp) - made.size, made.size};
    return made;
  }
  void deallocate(boost::context::stack_context& made) noexcept {
    if (__asan_unpoison_memory_region != nullptr) {
      __asan_unpoison_memory_region(static_cast<const char*>(made.sp) - made.size, made.size);
    }
    pages.deallocate(made);
  }
};

// Keeps, across a switch, what a fiber holds in its thread: its Caller, and the exceptions that it
// is throwing or handling (the first two members of the Itanium ABI's __cxa_eh_globals).
class Suspension {
 public:
  explicit Suspension(const Stack& stack)
      : stack_(stack), caller_(dropin::Caller::exchange(nullptr)) {
    swap_exceptions();
  }
  Suspension(const Suspension&) = delete;
  Suspension& operator=(const Suspension&) = delete;
  ~Suspension() {
    stack_.announce();
    swap_exceptions();
    dropin::Caller::exchange(caller_);
  }

 private:
  struct Exceptions {
    void* caught = nullptr;
    unsigned int uncaught = 0;
  };

  void swap_exceptions() {
    std::swap(exceptions_, *reinterpret_cast<Exceptions*>(abi::__cxa_get_globals()));
  }

  const Stack& stack_;
  dropin::Caller* caller_;
  Exceptions exceptions_;
};

class FiberDoorbell final : public sim::Doorbell {
 public:
  explicit FiberDoorbell(const Stack& stack) : stack_(stack) {}

  // Fibers never interrupt each other, so there is no need for a lock.
  void ring() override {
    rung_ = true;
    if (sleeper_ != nullptr)
      boost::fibers::context::active()->schedule(std::exchange(sleeper_, nullptr));
  }
  // No timeout: if every fiber sleeps, the engine has already given its verdict.
  void wait() override {
    while (!std::exchange(rung_, false)) {
      const Suspension suspension(stack_);
      sleeper_ = boost::fibers::context::active();
      sleeper_->suspend();
    }
  }
  void give_way() override {
    const Suspension suspension(stack_);
    boost::this_fiber::yield();
  }

 private:
  const Stack& stack_;
  boost::fibers::context* sleeper_ = nullptr;
  bool rung_ = false;
};

}  // namespace

// On a thread of their own, which keeps Boost's scheduler out of the caller's.
void run_fibers(sim::LocalJob& job, int ranks, const Life& live) {
  std::jthread([&] {
    std::vector<Stack> stacks(ranks);
    std::optional<Stack> own;
    std::vector<boost::fibers::fiber> fibers;
    fibers.reserve(ranks);
    try {
      for (int rank = 0; rank < ranks; ++rank) {
        fibers.emplace_back(std::allocator_arg, StackAllocator{&stacks[rank]}, [&, rank] {
          const Stack last = stacks[rank].announce();
          if (!own) own = last;
          live(job.join(rank, std::make_unique<FiberDoorbell>(stacks[rank])), rank);
        });
      }
    } catch (const std::bad_alloc&) {
      job.fail(static_cast<int>(fibers.size()), "there is no room for its stack");
    }
    for (boost::fibers::fiber& fiber : fibers) fiber.join();
    if (own) own->announce();
  }).join();
}

}  // namespace manyrank
