// Says, for every op, how it runs on a virtual device.

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <sstream>

#include "device/install.h"
#include "device/kernels.h"
#include "device/matrix_products.h"
#include "device/random_ops.h"
#include "device/rms_norm.h"
#include "device/widened.h"

namespace manyrank::pytorch {
namespace {

struct Way {
  Route route;
  OpTraits traits;
};

// Other ops with a CPU kernel go to the host with no traits.
std::map<std::string, Way> special_ways() {
  std::map<std::string, Way> ways;
  const auto add = [&](const Way& way, const char* names) {
    std::istringstream words(names);
    for (std::string name; words >> name;) ways.emplace("aten::" + name, way);
  };
  // They must keep the real storage.
  add({Route::direct},
      "as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to "
      "set_.source_Storage set_.source_Storage_storage_offset set_.source_Tensor");
  add({Route::resize}, "resize_");
  add({Route::record}, "record_stream");
  // Composites that would pick a backend by device.
  add({Route::host, {.kernel = &run_widened}}, "convolution _convolution convolution_backward");
  add({Route::host, {.mixes_devices = true}},
      "_ctc_loss.Tensor _ctc_loss_backward.Tensor fill_.Tensor");
  add({Route::host, {.mixes_devices = true, .copies = true}}, "copy_");
  add({Route::host, {.indexes = true, .picks = true}},
      "index.Tensor index.Tensor_out _index_put_impl_");
  add({Route::host, {.picks = true}},
      "index_select index_select.out gather gather.out index_add_ index_copy_ index_reduce_ "
      "index_fill_.int_Scalar index_fill_.int_Tensor scatter_.src scatter_.value scatter_add_ "
      "scatter_reduce_.two embedding_renorm_");
  add({Route::host, {.checks_finite = true}}, "_amp_foreach_non_finite_check_and_unscale_");
  add({Route::host, {.kernel = &run_widened}},
      "mm mm.out addmm addmm.out addmm_ bmm bmm.out baddbmm baddbmm.out baddbmm_ addbmm addbmm.out "
      "addbmm_ addmv addmv.out addmv_ dot");
  add({Route::host, {.kernel = &run_norm}},
      "linalg_vector_norm norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype");
  add({Route::host, {.kernel = &run_scaled_mm}},
      "_scaled_mm _scaled_mm.out _scaled_mm_v2 _scaled_mm_v2.out");
  add({Route::host, {.kernel = &run_int_mm}}, "_int_mm _int_mm.out");
  add({Route::host, {.kernel = &run_grouped_mm}}, "_grouped_mm");
  add({Route::host, {.kernel = &run_scaled_grouped_mm}},
      "_scaled_grouped_mm _scaled_grouped_mm_v2");
  add({Route::host, {.kernel = &run_rms_norm}}, "_fused_rms_norm");
  add({Route::host, {.kernel = &run_rms_norm_backward}}, "_fused_rms_norm_backward");
  for (const auto& [name, kernel] : random_kernels())
    add({Route::host, {.kernel = kernel}}, name.c_str());
  return ways;
}

// The first three call back into process groups, and take device tensors as they are. The others
// have kernels of our own.
bool is_left_alone(const std::string& name) {
  return name.starts_with("c10d::") || name.starts_with("_c10d_functional") ||
         name.starts_with("_dtensor::") || name == "aten::empty.memory_format" ||
         name == "aten::empty_strided";
}

// The foreach ops of optimizers. Each is one op, as on a GPU, which saves planning one a tensor.
const OpTable<Route>& list_ops() {
  static const auto* const table = [] {
    auto* const ops = new OpTable<Route>;
    ops->add(Route::lists,
             "_foreach_add_ _foreach_sub_ _foreach_mul_ _foreach_div_ _foreach_lerp_ "
             "_foreach_addcmul_ _foreach_addcdiv_ _foreach_sqrt _foreach_sqrt_ _foreach_zero_");
    return ops;
  }();
  return *table;
}

std::optional<Way> plain_way(const c10::OperatorHandle& op) {
  using enum c10::DispatchKey;
  // The overloads with a single tensor have rules of their own for its device.
  const c10::OperatorName& id = op.operator_name();
  if (!list_ops().of(id.name).empty() && id.overload_name != "Tensor") return Way{Route::lists};
  if (op.hasKernelForDispatchKey(CPU)) return Way{Route::host};
  if (!op.hasKernelForDispatchKey(CUDA)) return std::nullopt;
  const bool is_composite = op.hasKernelForDispatchKey(CompositeExplicitAutograd) ||
                            op.hasKernelForDispatchKey(CompositeImplicitAutograd);
  return Way{is_composite ? Route::direct : Route::refuse};
}

// From the tables that go by an op's name alone.
void add_named_traits(const c10::FunctionSchema& schema, OpTraits& traits) {
  traits.uses = use_rules_of(schema);
  traits.checks = cuda_checks().of(schema.name());
  for (const SyncTest test : sync_tests().of(schema.name())) traits.syncs_if = test;
  for (const TypeSet types : types_to_widen().of(schema.name())) traits.widened_types = types;
  for (const dry::OpKind kind : dry::op_kinds().of(schema.name())) traits.dry_kind = kind;
  traits.dry_checks = dry::argument_checks().of(schema.name());
}

void route(bool apply) {
  static auto* const known = new std::set<std::string>;
  const std::map<std::string, Way> special = special_ways();
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& id : dispatcher.getAllOpNames()) {
    const std::string name = c10::toString(id);
    const auto op = dispatcher.findOp(id);
    if (!known->insert(name).second || !apply || !op || is_left_alone(name)) continue;
    const auto listed = special.find(name);
    if (auto way = listed != special.end() ? listed->second : plain_way(*op)) {
      if (op->hasSchema()) add_named_traits(op->schema(), way->traits);
      route_op(id, way->route, std::move(way->traits));
    }
    for (const c10::DispatchKey key : kOtherLayouts) {
      if (op->hasKernelForDispatchKey(key)) refuse_op(id, key);
    }
  }
}

}  // namespace

void route_new_ops(const std::function<void()>& define) {
  route(/*apply=*/false);
  define();
  route(/*apply=*/true);
}

std::vector<std::string> unknown_listed_ops() {
  std::vector<std::string> unknown = unknown_use_rules();
  for (const auto& names :
       {cuda_checks().unknown(), sync_tests().unknown(), types_to_widen().unknown(),
        list_ops().unknown(), dry::op_kinds().unknown(), dry::argument_checks().unknown()}) {
    unknown.insert(unknown.end(), names.begin(), names.end());
  }
  for (const auto& [name, way] : special_ways()) {
    const std::size_t dot = std::min(name.find('.'), name.size());
    const std::string overload = name.substr(std::min(dot + 1, name.size()));
    if (!c10::Dispatcher::singleton().findSchema({name.substr(0, dot), overload})) {
      unknown.push_back(name);
    }
  }
  return unknown;
}

void install_devices() {
  install_guard();
  install_allocators();
  install_hooks();
  install_kernels();
  route(/*apply=*/true);
}

}  // namespace manyrank::pytorch
