// The online softmax of one head. Scores are kept times log2(e).
#pragma once

#include <cfloat>

#include "attention/latent/plan.h"
#include "ptx/arch.cuh"

namespace ex::latent {

// Its reference is finite, so that differences of references are never NaN.
EX_DEVICE Mass no_mass() { return {-FLT_MAX, 0}; }

// Never fused with the subtraction of the reference: the top score must cancel exactly, however large it is.
EX_DEVICE float score_of(float product, const Params& params) { return __fmul_rn(product, params.factor); }

// Makes room for scores up to `top`, and returns the factor by which earlier results shrink. The reference moves only
// when a weight would pass 16, so that most tiles leave the results alone.
EX_DEVICE float follow(Mass& mass, float top) {
  const float reference = top > mass.reference + 4 ? top : mass.reference;
  const float decay = ptx::exp2_approx(mass.reference - reference);
  mass = {reference, mass.sum * decay};
  return decay;
}

EX_DEVICE float weigh(Mass& mass, float score) {
  const float weight = ptx::exp2_approx(score - mass.reference);
  mass.sum += weight;
  return weight;
}

EX_DEVICE float normalizer_of(Mass mass) { return mass.sum == 0 ? 0 : ptx::reciprocal_approx(mass.sum); }

// Multiplies each of a warp's 16 rows by its entry of `factors`.
template <typename Mma, int kBlocks>
EX_DEVICE void scale_rows(float (&acc)[kBlocks][8], const float* factors) {
  const float own[2] = {factors[Mma::row(0)], factors[Mma::row(1)]};
  if (__any_sync(kAllLanes, own[0] != 1 || own[1] != 1)) {
#pragma unroll
    for (int i = 0; i < kBlocks * 8; ++i) acc[i / 8][i % 8] *= own[i / 2 % 2];
  }
}

}  // namespace ex::latent
