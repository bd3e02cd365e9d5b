#include <cstring>

#include "manyrank/dropin/session.h"
#include "manyrank/run.h"

namespace manyrank {
namespace {

struct CurrentRank {
  const Rank* rank = nullptr;
};

void copy_at_once(const sim::Context& context, void* to, const void* from, std::size_t size) {
  if (size == 0) return;
  if (context.card() != nullptr) return context.card()->copy_now(to, from, size);
  std::memcpy(to, from, size);
}

}  // namespace

Rank::Rank(dropin::Session& session, int index, int size, const ncclUniqueId& id)
    : session_(session), index_(index), size_(size) {
  dropin::Caller& caller = dropin::Caller::current();
  caller.in_user_code = false;
  stream_ = static_cast<cudaStream_t>(session.create_stream(device(), /*blocking=*/false));
  if (ncclCommInitRank(&comm_, size, id, index) != ncclSuccess) {
    throw std::runtime_error(ncclGetLastError(nullptr));
  }
  caller.in_user_code = true;
  caller.return_address = nullptr;
  caller.parts.get<CurrentRank>().rank = this;
}

const Rank* Rank::current() { return dropin::Caller::current().parts.get<CurrentRank>().rank; }

int Rank::node() const { return context().node(); }
int Rank::device() const { return index_ % context().topology().devices_per_node; }
bool Rank::is_aborted() const { return dropin::Caller::current().saw_abort; }
sim::Context& Rank::context() const { return session_.context(); }

void Rank::synchronize() const {
  if (is_aborted()) throw sim::JobAborted("a finding has ended the job");
  dropin::Caller::current().return_address = __builtin_return_address(0);
  context().synchronize(session_.enter_stream(stream_, device()));
}

void Rank::fail(const std::string& error, const std::string& file, int line) const {
  context().post(sim::Fail{.error = error, .site = {file, line}});
}

void Rank::inject(Fault::Kind kind, std::uint64_t at) const { context().inject(kind, at); }

void* Rank::upload_bytes(const void* from, std::size_t size) const {
  dropin::Caller::current().return_address = __builtin_return_address(0);
  void* const pointer = session_.allocate(dropin::Session::Kind::device, device(), size);
  // At once and on no stream, so that every stream may use it.
  copy_at_once(context(), pointer, from, size);
  return pointer;
}

void Rank::download_bytes(void* to, const void* from, std::size_t size) const {
  // A race should name the test's line, and not this one.
  dropin::Caller::current().return_address = __builtin_return_address(0);
  const auto block = session_.find(from);
  if (size != 0 && (block ? size > block->room_from(from) : !session_.is_on_card(from))) {
    throw std::runtime_error("download: these are not " + std::to_string(size) +
                             " bytes of device memory");
  }
  const sim::Stream stream = session_.enter_stream(stream_, device());
  context().access(stream, "download", std::array{sim::Access{sim::address_of(from), size, false}});
  copy_at_once(context(), to, from, size);
  context().synchronize(stream);
}

}  // namespace manyrank
