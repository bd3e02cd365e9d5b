#include "device/dry/op_kinds.h"

namespace manyrank::pytorch::dry {

const OpTable<OpKind>& op_kinds() {
  static const auto* const table = [] {
    auto* const kinds = new OpTable<OpKind>;
    kinds->add(OpKind::fills, "fill_ zero_");
    kinds->add(OpKind::draws, "uniform_ normal_ exponential_ bernoulli_ random_");
    kinds->add(OpKind::moves, "cat index_select gather flip roll");
    kinds->add(OpKind::summarizes, "any all sum max amax count_nonzero");
    kinds->add(OpKind::chooses, "topk sort argmax argmin multinomial");
    kinds->add(OpKind::counts, "histc bincount");
    kinds->add(OpKind::scatters, "scatter scatter_ scatter_add scatter_add_ index_add index_add_");
    kinds->add(OpKind::selects, "nonzero masked_select index _index_put_impl_");
    kinds->add(OpKind::repeats, "repeat_interleave");
    kinds->add(OpKind::deduplicates,
               "_unique _unique2 unique_dim unique_consecutive unique_dim_consecutive");
    kinds->add(OpKind::solves,
               "linalg_cholesky_ex linalg_inv_ex linalg_lu_factor_ex linalg_ldl_factor_ex "
               "_linalg_solve_ex");
    kinds->add(OpKind::composed, "_fused_rms_norm _fused_rms_norm_backward");
    kinds->add(OpKind::reads_item, "_local_scalar_dense");
    kinds->add(OpKind::compares_all, "equal");
    return kinds;
  }();
  return *table;
}

}  // namespace manyrank::pytorch::dry
