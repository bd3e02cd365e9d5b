#include "device/dry/contents.h"

#include <ATen/ops/from_blob.h>

#include <mutex>
#include <unordered_map>

#include "device/op.h"
#include "device/runtime.h"

namespace manyrank::pytorch::dry {
namespace {

struct Written {
  Contents contents;
  std::size_t size = 0;
  at::ScalarType type{};
};

struct WrittenBlocks {
  std::mutex mutex;
  std::unordered_map<const void*, Written> by_address;
};

std::int64_t most_small_floats = -1;
thread_local std::int64_t thread_floats = 0;
thread_local bool thread_passes_objects = false;

WrittenBlocks& written_blocks() {
  static auto* const instance = new WrittenBlocks;
  return *instance;
}

// A graph's replay gives one address to several storages, and frees none of them.
std::optional<Written> find_written(const void* data, std::size_t size) {
  const std::lock_guard lock(written_blocks().mutex);
  const auto found = written_blocks().by_address.find(data);
  if (found == written_blocks().by_address.end() || found->second.size != size) return std::nullopt;
  return found->second;
}

}  // namespace

void switch_on(std::int64_t most_floats) { most_small_floats = most_floats; }
std::int64_t allow_floats(std::int64_t count) { return std::exchange(thread_floats, count); }
bool is_on() { return most_small_floats >= 0; }

bool is_small(std::size_t bytes, at::ScalarType type) {
  if (c10::isFloatingType(type) || c10::isComplexType(type)) {
    return std::cmp_less_equal(bytes / c10::elementSize(type),
                               std::max(most_small_floats, thread_floats));
  }
  return bytes <= kMostSmallBytes || thread_passes_objects;
}

bool set_passes_objects(bool passes) { return std::exchange(thread_passes_objects, passes); }

Block::Block(const at::TensorBase& tensor)
    : data_(tensor.storage().mutable_data()),
      size_(tensor.storage().nbytes()),
      type_(tensor.scalar_type()) {}

// A small block that nothing has written has whatever bytes it has, as on a GPU.
Contents Block::contents() const {
  if (const auto written = find_written(data_, size_)) return written->contents;
  return is_small() ? Contents{true, Origin::real} : Contents();
}

bool Block::was_written() const { return find_written(data_, size_).has_value(); }

void Block::set(const Contents& contents) const {
  if (size_ == 0) return;
  const std::lock_guard lock(written_blocks().mutex);
  written_blocks().by_address[data_] = {contents, size_, type_};
}

bool Block::can_store() const {
  const auto written = find_written(data_, size_);
  return written ? written->contents.is_stored || dry::is_small(size_, written->type) : is_small();
}

void Block::store() const {
  std::optional<Written> written = find_written(data_, size_);
  if (!written || std::exchange(written->contents.is_stored, true)) return;
  const c10::impl::ExcludeDispatchKeyGuard plain(kAboveKernels | c10::python_ks);
  const at::DisableRecordFunctionGuard unobserved;
  const at::ScalarType type = written->type == at::kFloat4_e2m1fn_x2 ? at::kByte : written->type;
  const auto count = static_cast<std::int64_t>(size_ / c10::elementSize(type));
  at::from_blob(data_, {count}, type).fill_(written->contents.value);
  const std::lock_guard lock(written_blocks().mutex);
  written_blocks().by_address[data_] = *written;
}

bool Block::pass_on(std::span<const std::byte> from, std::span<const std::byte> to) {
  if (!is_on()) return true;
  std::optional<Written> written = find_written(from.data(), from.size());
  if (!written) return from.size() <= kMostSmallBytes;
  written->size = to.size();
  if (written->contents.is_stored && !dry::is_small(to.size(), written->type))
    written->contents = {};
  const std::lock_guard lock(written_blocks().mutex);
  written_blocks().by_address[to.data()] = *written;
  return written->contents.is_stored;
}

void Block::forget(const void* data) {
  // In a forked child, the lock may belong to a thread that was left behind.
  if (!is_on() || is_in_bad_fork()) return;
  const std::lock_guard lock(written_blocks().mutex);
  written_blocks().by_address.erase(data);
}

bool fills_storage(const at::TensorBase& tensor) {
  return tensor.nbytes() == tensor.storage().nbytes() && tensor.is_non_overlapping_and_dense();
}

bool make_readable(const at::TensorBase& tensor) {
  if (!is_on()) return true;
  const Block block(tensor);
  if (block.can_store()) block.store();
  return block.can_store();
}

}  // namespace manyrank::pytorch::dry
