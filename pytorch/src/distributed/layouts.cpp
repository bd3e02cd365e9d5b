#include "distributed/layouts.h"

#include <algorithm>

#include "device/runtime.h"

namespace manyrank::pytorch {
namespace {

// The order of a dense tensor's elements in memory, in a form that does not depend on its shape.
// Memory holds runs of `period` elements in row-major order, each rearranged in the same way.
struct ElementOrder {
  std::string pattern;  // empty if nothing is rearranged
  std::int64_t period = 1;
};

ElementOrder element_order(const at::Tensor& tensor) {
  if (tensor.is_contiguous()) return {};
  struct Axis {
    std::int64_t size;
    std::int64_t stride;
  };
  // Neighbours that are also neighbours in memory become one axis. A complex element is two reals.
  const std::int64_t parts = tensor.is_complex() ? 2 : 1;
  std::vector<Axis> axes;
  if (parts > 1) axes.push_back({parts, 1});
  std::int64_t period = parts;
  for (std::int64_t dim = tensor.dim() - 1; dim >= 0; --dim) {
    const Axis axis{tensor.size(dim), tensor.stride(dim) * parts};
    if (axis.size == 1) continue;
    period *= axis.size;
    if (!axes.empty() && axes.back().size * axes.back().stride == axis.stride) {
      axes.back().size *= axis.size;
    } else {
      axes.push_back(axis);
    }
  }
  // The first axis only repeats the pattern, if it is also the slowest in memory.
  if (axes.back().size * axes.back().stride == period) {
    period /= axes.back().size;
    axes.pop_back();
  }
  ElementOrder order{.period = period};
  for (const Axis& axis : axes) order.pattern += c10::str(axis.size, ":", axis.stride, " ");
  return order;
}

std::string layout_name(const at::Tensor& tensor) {
  const at::MemoryFormat format = tensor.suggest_memory_format();
  if (format == at::MemoryFormat::Contiguous || !tensor.is_contiguous(format)) {
    return c10::str("shape ", tensor.sizes(), " with strides ", tensor.strides());
  }
  return c10::str("shape ", tensor.sizes(), " in channels_last", tensor.dim() == 5 ? "_3d" : "");
}

std::vector<fakecomm::Layout> layouts_of(const fakecomm::Call& call, const char* role,
                                         c10::ArrayRef<at::Tensor> side, int blocks) {
  std::vector<fakecomm::Layout> layouts;
  for (std::size_t i = 0; i < side.size(); ++i) {
    const at::Tensor& tensor = side[i];
    require_cuda_and_dense(tensor);
    if (tensor.is_contiguous()) continue;
    if (!tensor.is_non_overlapping_and_dense()) {
      report_tensor(call, role, tensor, "a tensor's elements are not the memory that NCCL uses",
                    "NCCL ignores strides, and PyTorch does not check them in this call: pass a "
                    "contiguous tensor.");
    }
    ElementOrder order = element_order(tensor);
    const auto count = static_cast<std::int64_t>(buffer_of(tensor).count);
    if (side.size() == 1 && count / blocks % order.period != 0) {
      report_tensor(call, role, tensor, "the ranks' parts of a tensor are interleaved in memory",
                    "NCCL cuts raw memory into one part for each rank: pass a contiguous tensor.");
    }
    layouts.resize(side.size());
    layouts[i] = {std::move(order.pattern), layout_name(tensor)};
  }
  return layouts;
}

}  // namespace

bool have_one_layout(const at::Tensor& a, const at::Tensor& b) {
  return a.is_non_overlapping_and_dense() && b.is_non_overlapping_and_dense() &&
         element_order(a).pattern == element_order(b).pattern;
}

fakecomm::Call with_tensors(fakecomm::Call call, c10::ArrayRef<at::Tensor> in,
                            c10::ArrayRef<at::Tensor> out, int ranks) {
  const fakecomm::Shape shape = shape_of(call, call.peer, ranks);
  call.in_layouts = layouts_of(call, "an input", in, std::max(shape.in, 1));
  call.out_layouts = layouts_of(call, "an output", out, std::max(shape.out, 1));
  call.in = buffers_of(in);
  call.out = buffers_of(out);
  return call;
}

void report_tensor(const fakecomm::Call& call, const char* role, const at::Tensor& tensor,
                   std::string problem, std::string advice) {
  sim::Context& context = active_context();
  const std::string row = c10::str(call.label.empty() ? name_of(call.op) : call.label, ": ", role,
                                   " has ", layout_name(tensor));
  const std::string message = c10::str(problem, ": ", row);
  context.flag({sim::FindingKind::invalid_buffer,
                std::move(problem),
                {{context.caller_site(), row}},
                std::move(advice)});
  // A line is flagged once, so this is reached if the program has caught that and tries again.
  C10_THROW_ERROR(ValueError, message);
}

}  // namespace manyrank::pytorch
