#pragma once

#include <cstddef>
#include <span>

#include "manyrank/kernels/types.h"

namespace manyrank::kernels {

// One rank's contribution to a reduction.
struct Operand {
  const std::byte* data = nullptr;
  ElementBits scale = 0;  // read for premul_sum only
};

// Departures from the usual fold.
struct Variant {
  bool fused = true;      // if not, premul_sum rounds each product before it adds
  std::size_t ranks = 0;  // what avg divides by, if not the number of operands
};

// Folds `count` elements of the operands into `out`, first operand first, the way they would
// travel from GPU to GPU:
//  - every hop rounds to the type; integers wrap and float8 saturates;
//  - min and max ignore a NaN and put -0 below +0;
//  - premul_sum scales the first operand, then adds each next one with one fused multiply-add
//    (float8 rounds the product too);
//  - avg is premul_sum by 1/n for floats, and a sum and one truncating division for integers;
//  - a lone operand is copied, or only scaled.
// A computed NaN has one fixed bit pattern per type. `out` may be one of the operands.
//
// This is the definition, one element at a time.
void reduce_scalar(DataType type, ReduceOp op, std::span<const Operand> operands, std::byte* out,
                   std::size_t count, Variant variant = {});

// The same bits as reduce_scalar, with the best vector instructions of this CPU.
void reduce(DataType type, ReduceOp op, std::span<const Operand> operands, std::byte* out,
            std::size_t count, Variant variant = {});

// The true result, rounded once, so that the order of the operands does not matter. This is no
// order of NCCL's; it shows how far they are from the truth. Integers, min and max are as above.
void reduce_exact(DataType type, ReduceOp op, std::span<const Operand> operands, std::byte* out,
                  std::size_t count);

// A memcpy for a target that will not be read soon: its old bytes are not fetched first.
void copy_past_cache(std::byte* to, const std::byte* from, std::size_t size);

}  // namespace manyrank::kernels
