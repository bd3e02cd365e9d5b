#pragma once

// What each block of device memory holds in a dry run.
//
// A large block is never touched, and all its elements read as one value. A small block has such a
// value too, until an op or a call needs its bytes. It is then filled, and is stored from there on.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>

namespace manyrank::pytorch::dry {

// For the rest of the process. A tensor of floats is small up to that many elements.
void switch_on(std::int64_t most_floats);
// For this thread, up to so many too. Returns the old number.
std::int64_t allow_floats(std::int64_t count);
bool is_on();

// Integers and flags steer programs, so they count as small for much longer than floats.
inline constexpr std::size_t kMostSmallBytes = std::size_t{8} << 20U;
bool is_small(std::size_t bytes, at::ScalarType type);
// While this is on, this thread's tensors of bytes are pickled objects. They are small at any
// size. Returns the old setting.
bool set_passes_objects(bool passes);

enum class Origin : std::uint8_t {
  real,      // a real run has these values too
  stand_in,  // they depend on some that were not computed
  drawn,     // the mean of a random draw that was not made
};

struct Contents {
  bool is_stored = false;
  Origin origin = Origin::stand_in;
  // Of every element. If the block is stored, it is only what a large copy of it would read as.
  c10::Scalar value = 1;

  [[nodiscard]] bool is_real() const { return origin == Origin::real; }
};

// A tensor's whole storage.
class Block {
 public:
  explicit Block(const at::TensorBase& tensor);

  [[nodiscard]] Contents contents() const;
  [[nodiscard]] bool was_written() const;
  void set(const Contents& contents) const;
  [[nodiscard]] bool is_small() const { return dry::is_small(size_, type_); }
  // Whether it is stored, or is small for the type that it was written with.
  [[nodiscard]] bool can_store() const;
  // Fills it with its value, unless it is stored.
  void store() const;

  [[nodiscard]] const void* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return size_; }

  // For a block that gets the first bytes of another. True if those must really be copied.
  static bool pass_on(std::span<const std::byte> from, std::span<const std::byte> to);
  // Call when a block is freed.
  static void forget(const void* data);

 private:
  void* data_;
  std::size_t size_;
  at::ScalarType type_;
};

bool fills_storage(const at::TensorBase& tensor);
// Stores the tensor's block if it can be. False if its bytes must not be touched.
bool make_readable(const at::TensorBase& tensor);

}  // namespace manyrank::pytorch::dry
