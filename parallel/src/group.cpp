#include "manyrank/parallel/group.h"

#include "require.h"

namespace manyrank::parallel {

void Pending::wait() {
  if (work_) work_->wait();
  *this = {};
}

Pending Group::all_reduce(const at::Tensor& tensor) const {
  if (!backend_) return {};
  std::vector tensors{tensor};
  return {backend_->allreduce(tensors), tensors};
}

Pending Group::broadcast(const at::Tensor& tensor, int root) const {
  if (!backend_) return {};
  std::vector tensors{tensor};
  c10d::BroadcastOptions options;
  options.rootRank = root;
  return {backend_->broadcast(tensors, options), tensors};
}

Pending Group::all_gather(at::Tensor whole, at::Tensor shard) const {
  if (backend_) return {backend_->_allgather_base(whole, shard), {whole, shard}};
  whole.copy_(shard);
  return {};
}

Pending Group::reduce_scatter(at::Tensor shard, at::Tensor whole) const {
  if (backend_) return {backend_->_reduce_scatter_base(shard, whole), {shard, whole}};
  shard.copy_(whole);
  return {};
}

Pending Group::send(const at::Tensor& tensor, int peer) const {
  require(backend_.defined(), "a group of one rank has no rank ", peer, " to send to");
  std::vector tensors{tensor};
  return {backend_->send(tensors, peer, 0), tensors};
}

Pending Group::receive(const at::Tensor& tensor, int peer) const {
  require(backend_.defined(), "a group of one rank has no rank ", peer, " to receive from");
  std::vector tensors{tensor};
  return {backend_->recv(tensors, peer, 0), tensors};
}

Range share_of(std::int64_t count, int part, int parts) {
  const std::int64_t larger = count % parts;  // the first parts get one more
  return {part * (count / parts) + std::min<std::int64_t>(part, larger),
          count / parts + (part < larger ? 1 : 0)};
}

}  // namespace manyrank::parallel
