#pragma once

// Which random words an H100 gives to which element of a tensor, and the numbers that cuRAND makes
// of them. Each GPU thread has a Philox stream of its own, and draws four words in each round.

#include <ATen/core/PhiloxRNGEngine.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "device/generator.h"

namespace manyrank::pytorch {

using Words = std::array<std::uint32_t, 4>;

inline Words words_of(PhiloxState state, std::int64_t thread, std::int64_t round) {
  at::philox_engine engine(state.seed, thread, state.offset / 4 + round);
  return {engine(), engine(), engine(), engine()};
}

// A kernel's threads come in blocks of 256, and an H100 SXM holds 2,048 on each of its 132 SMs.
inline std::int64_t threads_for(std::int64_t elements) {
  constexpr std::int64_t kBlock = 256;
  constexpr std::int64_t kMost = std::int64_t{132} * 2048;
  return std::min((elements + kBlock - 1) / kBlock * kBlock, kMost);
}

// Moves the generator past a kernel whose threads each make `per_round` elements in a round.
inline PhiloxState reserve_rounds(const at::Generator& generator, std::int64_t elements,
                                  int per_round) {
  return reserve_words(generator, 4 * ((elements - 1) / (threads_for(elements) * per_round) + 1));
}

// Sets each element to `value(words, slot)`. In a round, all threads fill their first slot before
// any fills its second, so a small tensor uses only the first.
template <typename T, typename Value>
void fill_by_slots(T* out, std::int64_t elements, int per_round, PhiloxState state,
                   const Value& value) {
  const std::int64_t threads = threads_for(elements);
  for (std::int64_t round = 0, first = 0; first < elements; ++round, first += threads * per_round) {
    for (std::int64_t thread = 0; thread < std::min(threads, elements - first); ++thread) {
      const Words words = words_of(state, thread, round);
      std::int64_t element = first + thread;
      for (int slot = 0; slot < per_round && element < elements; ++slot, element += threads) {
        out[element] = value(words, slot);
      }
    }
  }
}

// A round makes four floats, or two doubles.
template <typename Real>
inline constexpr int kRealsPerRound = sizeof(Words) / sizeof(Real);

// In (0, 1].
template <typename Real>
Real uniform_from(const Words& words, int slot) {
  if constexpr (std::is_same_v<Real, float>) {
    return static_cast<float>(words[slot]) * 0x1p-32F + 0x1p-33F;
  } else {
    const std::size_t low = 2 * static_cast<std::size_t>(slot);
    const std::uint64_t bits = words[low] ^ (std::uint64_t{words[low + 1]} << 21U);
    return static_cast<double>(bits) * 0x1p-53 + 0x1p-54;
  }
}

// Box and Muller's pair: the radius from one slot and the angle from the next, sine before cosine.
template <typename Real>
Real normal_from(const Words& words, int slot) {
  const int first = slot / 2 * 2;
  const Real radius = std::sqrt(-2 * std::log(uniform_from<Real>(words, first)));
  const Real angle = 2 * std::numbers::pi_v<Real> * uniform_from<Real>(words, first + 1);
  return radius * (slot == first ? std::sin(angle) : std::cos(angle));
}

}  // namespace manyrank::pytorch
