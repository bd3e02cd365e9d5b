#pragma once

// Values as bytes, for the way between a rank and the engine. Both ends are the same build on
// the same machine, and nothing is stored, so this is no format and has no version.
// A struct that is not trivially copyable lists its members in `static auto fields(auto& self)`.

#include <algorithm>
#include <cstring>
#include <span>
#include <stdexcept>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>

#include "manyrank/sim/ids.h"

namespace manyrank::sim::wire {
namespace detail {

template <typename T>
concept HasFields = requires(T& value) { T::fields(value); };
template <typename T>
concept Variant = requires(T value) { value.valueless_by_exception(); };
template <typename T>
concept Plain = std::is_trivially_copyable_v<T> && !HasFields<T> && !Variant<T>;

struct Writer {
  static constexpr std::size_t kFirstSize = 192;  // enough for a call

  Bytes& out;
  std::size_t used = 0;

  [[gnu::noinline]] void grow(std::size_t size) {
    out.resize(std::max(kFirstSize, 2 * used) + size);
  }

  void raw(const void* data, std::size_t size) {
    if (size == 0) return;
    if (size > out.size() - used) grow(size);
    std::memcpy(out.data() + used, data, size);
    used += size;
  }

  template <typename T>
  void put(const T& value) {
    if constexpr (Plain<T>) {
      raw(&value, sizeof(T));
    } else if constexpr (HasFields<T>) {
      std::apply([&](const auto&... field) { (put(field), ...); }, T::fields(value));
    } else if constexpr (Variant<T>) {
      put(value.index());
      std::visit([&](const auto& alternative) { put(alternative); }, value);
    } else if constexpr (Plain<typename T::value_type>) {
      put(value.size());
      raw(value.data(), value.size() * sizeof(typename T::value_type));
    } else {
      put(value.size());
      for (const auto& item : value) put(item);
    }
  }
};

struct Reader {
  std::span<const std::byte> in;

  static void require(bool holds) {
    if (!holds) throw std::runtime_error("manyrank: malformed message");
  }

  void raw(void* data, std::size_t size) {
    require(size <= in.size());
    if (size != 0) std::memcpy(data, in.data(), size);
    in = in.subspan(size);
  }

  template <typename T, std::size_t... kIndex>
  void get_alternative(T& value, std::size_t index, std::index_sequence<kIndex...> /*all*/) {
    require(index < sizeof...(kIndex));
    ((index == kIndex ? get(value.template emplace<kIndex>()) : void()), ...);
  }

  template <typename T>
  void get(T& value) {
    if constexpr (Plain<T>) {
      raw(&value, sizeof(T));
    } else if constexpr (HasFields<T>) {
      std::apply([&](auto&... field) { (get(field), ...); }, T::fields(value));
    } else {
      std::size_t number = 0;
      get(number);
      if constexpr (Variant<T>) {
        get_alternative(value, number, std::make_index_sequence<std::variant_size_v<T>>());
      } else {
        require(number <= in.size());
        value.resize(number);
        if constexpr (Plain<typename T::value_type>) {
          raw(value.data(), number * sizeof(typename T::value_type));
        } else {
          for (auto& item : value) get(item);
        }
      }
    }
  }
};

}  // namespace detail

template <typename T>
Bytes encode(const T& value) {
  Bytes bytes;
  detail::Writer writer{bytes};
  writer.put(value);
  bytes.erase(bytes.begin() + writer.used, bytes.end());
  return bytes;
}

template <typename T>
T decode(std::span<const std::byte> bytes) {
  T value{};
  detail::Reader{bytes}.get(value);
  return value;
}

}  // namespace manyrank::sim::wire
