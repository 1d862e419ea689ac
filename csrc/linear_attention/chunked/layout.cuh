// The gated delta rule in chunks of C tokens: what its two kernels agree on.
//
// Let S be the state before a chunk, and G the running sum of log_decay within it. With the tokens as rows,
//   L[i][j] = beta[i] * exp(G[i] - G[j]) * k[i] . k[j]   for j < i
//   P[i][j] =           exp(G[i] - G[j]) * q[i] . k[j]   for j <= i
//   D   = inverse(I + L) * diag(beta) * (V - diag(exp(G)) * K * S)
//   out = scale * (diag(exp(G)) * Q * S + P * D)
//   S   = exp(G[C-1]) * S + K' * diag(exp(G[C-1] - G)) * D
// No exponent is positive, so strong decay cannot overflow. `prepare` makes all that does not depend on S, for every
// chunk at once. `scan` walks each sequence's chunks with S in its accumulators.
//
// Queries and keys are never rounded. A key is multiplied by the power of two in its normalising factor, which keeps
// the products within float16's range, and the rest of that factor joins the fp32 ones.
//
// A repeated key repeats the entries of the inverse, whose rounding errors would then add up over a chunk, to 40
// epsilons. So the inverse is made, and its diagonal blocks are applied, as a rounded part and a remainder.
#pragma once

#include "linear_attention/delta_rule.h"
#include "linear_attention/sequences.cuh"
#include "tile/mma.cuh"

namespace ex::linear_attention {

// The diagonal matrices above, for one token.
struct alignas(16) TokenFactors {
  float key_reads;    // of K * S
  float query_reads;  // of Q * S
  float key_writes;   // of D, on its way into S
  float chunk_decay;  // the same for all of a chunk
};

// Tier 90 multiplies with wgmma. Smaller keys are padded with zeros to kSize.
template <int kTierNumber, typename T, int kSize>
struct ChunkShape {
  using Element = T;
  using WarpMma = Mma<kTierNumber == 90 ? 80 : kTierNumber, T>;
  static constexpr int kTier = kTierNumber, kKeySize = kSize, kKeyBlocks = kSize / 16;
  // A short chunk needs fewer products for each token, and fits a T4. A long one waits for wgmma less often.
  static constexpr int kTokens = kTier == 90 ? 64 : 32, kTokenBlocks = kTokens / 16;

  // A token's record for one value head is its row of P up to the diagonal 16x16 block, its row of the solver
  // (inverse(I + L) * diag(beta), transposed) from that block on, what rounding took from the solver's diagonal
  // block, and its factors.
  static constexpr int kSolverOffset = 16 * sizeof(T);  // where the solver's column 0 would be
  static constexpr int kRemainderOffset = kSolverOffset + kTokens * sizeof(T);
  static constexpr int kFactorsOffset = kRemainderOffset + 16 * sizeof(T);
  static constexpr int kRecordBytes = kFactorsOffset + sizeof(TokenFactors);
};

// What `prepare` leaves for `scan`.
struct ChunkScratch {
  int* claimed;     // how many works `scan` has handed out, beyond one for each block
  Span* sequences;  // those that go in chunks, then empty ones
  char* keys;       // [key head][token][kKeySize]
  char* records;    // [value head][token]
  int max_sequences;
};

EX_DEVICE bool goes_in_chunks(const Span& span) {
  return span.slot >= 0 && span.end - span.first > kMaxRecurrentTokens;
}

}  // namespace ex::linear_attention
