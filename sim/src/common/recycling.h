#pragma once

// Containers whose removed elements stay alive with their buffers, and are handed out again. A job
// that repeats its calls thus stops allocating. A reused element still holds its earlier value, so
// whoever adds one sets all of its fields.

#include <algorithm>
#include <cstddef>
#include <map>
#include <utility>
#include <vector>

namespace manyrank::sim {

template <typename T>
class RecyclingList {
 public:
  // The element that add() will give.
  T& next() { return size_ == slots_.size() ? slots_.emplace_back() : slots_[size_]; }
  T& add() {
    T& added = next();
    ++size_;
    return added;
  }
  // The others keep their order.
  void remove(std::size_t index) {
    for (--size_; index < size_; ++index) std::swap(slots_[index], slots_[index + 1]);
  }
  void clear() { size_ = 0; }

  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  T& operator[](std::size_t index) { return slots_[index]; }
  T* begin() { return slots_.data(); }
  T* end() { return slots_.data() + size_; }
  [[nodiscard]] const T* begin() const { return slots_.data(); }
  [[nodiscard]] const T* end() const { return slots_.data() + size_; }

 private:
  std::vector<T> slots_;
  std::size_t size_ = 0;
};

// Sorted by key. A removed value stays readable until the next add().
template <typename Key, typename Value>
class RecyclingMap {
 public:
  // The key must be new.
  Value& add(const Key& key) {
    if (spare_.empty()) return map_[key];
    auto node = std::move(spare_.back());
    spare_.pop_back();
    node.key() = key;
    return map_.insert(map_.end(), std::move(node))->second;
  }
  // Returns the value. The key must be there.
  Value& remove(const Key& key) { return spare_.emplace_back(map_.extract(key)).mapped(); }

  // Null if there is none.
  Value* find(const Key& key) {
    const auto found = map_.find(key);
    return found != map_.end() ? &found->second : nullptr;
  }
  [[nodiscard]] const Value* find(const Key& key) const {
    return const_cast<RecyclingMap*>(this)->find(key);
  }
  [[nodiscard]] bool contains(const Key& key) const { return map_.contains(key); }
  [[nodiscard]] bool empty() const { return map_.empty(); }
  auto begin() { return map_.begin(); }
  auto end() { return map_.end(); }
  [[nodiscard]] auto begin() const { return map_.begin(); }
  [[nodiscard]] auto end() const { return map_.end(); }

 private:
  std::map<Key, Value> map_;
  std::vector<typename std::map<Key, Value>::node_type> spare_;
};

// First in, first out, for small values. Unlike a std::deque, it allocates only to grow.
template <typename T>
class Fifo {
 public:
  void push(const T& item) { items_.push_back(item); }
  void pop() {
    if (2 * ++first_ < items_.size()) return;
    items_.erase(items_.begin(), items_.begin() + std::exchange(first_, 0));
  }
  void clear() {
    items_.clear();
    first_ = 0;
  }

  [[nodiscard]] std::size_t size() const { return items_.size() - first_; }
  [[nodiscard]] bool empty() const { return items_.empty(); }
  [[nodiscard]] const T& front() const { return items_[first_]; }
  const T& operator[](std::size_t index) const { return items_[first_ + index]; }

 private:
  std::vector<T> items_;
  std::size_t first_ = 0;
};

// Scratch values for threads that need one each while they are held.
template <typename T>
class Spares {
 public:
  T take() {
    if (spare_.empty()) return {};
    T value = std::move(spare_.back());
    spare_.pop_back();
    return value;
  }
  void give_back(T&& value) { spare_.push_back(std::move(value)); }

 private:
  std::vector<T> spare_;
};

}  // namespace manyrank::sim
