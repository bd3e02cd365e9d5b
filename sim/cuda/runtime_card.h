#pragma once

// Every call that the CUDA back end makes. It is compiled twice: with the real runtime, and with
// the stand-in for tests. Each build adds reduce(), and an `Entry` that lives during each call.

#include <cuda_runtime.h>

#include <string>

#include "manyrank/sim/card.h"

namespace manyrank::sim {

template <typename Entry>
class RuntimeCard : public Card {
 public:
  std::byte* allocate(std::size_t size) override {
    const Entry entry;
    void* block = nullptr;
    const cudaError_t result = cudaMalloc(&block, size);
    if (result != cudaErrorMemoryAllocation) check(result);
    return result == cudaSuccess ? static_cast<std::byte*>(block) : nullptr;
  }
  void free(std::byte* block) override { call(cudaFree, block); }
  bool reaches(const void* byte) override {
    cudaPointerAttributes attributes{};
    call(cudaPointerGetAttributes, &attributes, byte);
    return attributes.type != cudaMemoryTypeUnregistered;
  }

  Queue create_queue() override {
    cudaStream_t stream = nullptr;
    call(cudaStreamCreateWithFlags, &stream, cudaStreamNonBlocking);
    return stream;
  }
  void destroy_queue(Queue queue) override { call(cudaStreamDestroy, stream_of(queue)); }
  void order(Queue first, Queue then) override {
    cudaEvent_t event = nullptr;
    call(cudaEventCreateWithFlags, &event, cudaEventDisableTiming);
    call(cudaEventRecord, event, stream_of(first));
    call(cudaStreamWaitEvent, stream_of(then), event, 0);
    call(cudaEventDestroy, event);
  }
  void synchronize(Queue queue) override { call(cudaStreamSynchronize, stream_of(queue)); }
  bool is_capturing(Queue queue) override {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    call(cudaStreamIsCapturing, stream_of(queue), &status);
    return status != cudaStreamCaptureStatusNone;
  }

  void copy(Queue queue, void* to, const void* from, std::size_t size) override {
    call(cudaMemcpyAsync, to, from, size, cudaMemcpyDefault, stream_of(queue));
  }
  void fill(Queue queue, void* to, int value, std::size_t size) override {
    call(cudaMemsetAsync, to, value, size, stream_of(queue));
  }

 protected:
  static cudaStream_t stream_of(Queue queue) { return static_cast<cudaStream_t>(queue); }
  static void check(cudaError_t result) {
    if (result == cudaSuccess) return;
    throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(result));
  }

 private:
  template <typename Function, typename... Arguments>
  static void call(Function function, Arguments... arguments) {
    const Entry entry;
    check(function(arguments...));
  }
};

}  // namespace manyrank::sim
