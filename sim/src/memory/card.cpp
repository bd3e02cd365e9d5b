#include "manyrank/sim/card.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <string>

#include "manyrank/sim/os.h"
#include "manyrank/sim/settings.h"

namespace manyrank::sim {
namespace {

// The stand-in runtime has a Card of its own. The real one is apart from libmanyrank, which so
// needs no CUDA.
Card* open_card() {
  const std::filesystem::path own = os::locate_code(reinterpret_cast<void*>(&Card::get)).first;
  const std::string file =
      is_gpu_emulated() ? "libcudart.so.13" : own.parent_path() / "libmanyrank_cuda.so";
  void* const library = dlopen(file.c_str(), RTLD_NOW);
  void* const open = library != nullptr ? dlsym(library, "manyrank_open_card") : nullptr;
  if (open == nullptr) {
    throw NoGpu(is_gpu_emulated() ? "MANYRANK_CARD=virtual needs manyrank's own libcudart.so.13"
                                  : "this manyrank has no CUDA kernels: build it again with nvcc "
                                    "on PATH, on a machine with a GPU or with MANYRANK_CUDA=ON");
  }
  std::string why;
  Card* const card = reinterpret_cast<Card* (*)(std::string&)>(open)(why);
  if (card == nullptr) throw NoGpu("there is no GPU: " + why);
  return card;
}

}  // namespace

bool Card::is_played() { return is_gpu_emulated(); }

Card& Card::get() {
  static Card* const card = open_card();
  return *card;
}

CardShare::~CardShare() {
  try {
    for (std::byte* const block : blocks_) card.free(block);
    for (Card::Queue other : queues_) card.destroy_queue(other);
    card.destroy_queue(queue);
  } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): a rank has reported it
  }
}

std::byte* CardShare::allocate(std::size_t size) {
  std::byte* const block = card.allocate(size);
  const std::lock_guard lock(mutex_);
  if (block != nullptr) blocks_.insert(block);
  return block;
}

void CardShare::free(std::byte* block) {
  {
    const std::lock_guard lock(mutex_);
    blocks_.erase(block);
  }
  card.free(block);
}

void CardShare::copy_now(void* to, const void* from, std::size_t size) {
  card.copy(queue, to, from, size);
  card.synchronize(queue);
}

Card::Queue CardShare::add_queue() {
  const std::lock_guard lock(mutex_);
  return *queues_.insert(card.create_queue()).first;
}

}  // namespace manyrank::sim
