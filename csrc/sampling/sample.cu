// Sampling without a sort. Three passes spread each row over many blocks, and one block ends it:
//
//   find_peaks     the best score, which is all that a greedy choice needs
//   fill_bins      the count and the mass of each bin of scores
//   split_tokens   finds the bins in which top-k and top-p may cut. It lists their tokens as candidates, and adds up
//                  each tile's mass in the bins above them.
//   draw_token     finds the exact cuts among the candidates, then the tile and the token that `uniform` falls on
//
// All sums are of integers, so neither the order of the atomics nor the number of blocks changes a result.
#include <algorithm>

#include "ptx/arch.cuh"
#include "runtime/launch.cuh"
#include "sampling/row.cuh"

namespace ex {
namespace sampling {
namespace {

constexpr int kBlocksPerSm = 2;
static_assert(kMaxVocabulary / kTileSize <= kBins, "a histogram holds the tiles' masses");

// Where a row's cuts lie. Top-p's depends on how much top-k keeps of its own bin, so it has a range. kBins is nowhere.
struct Cuts {
  int top_k_bin = kBins;
  int first_bin = kBins, last_bin = kBins;  // of the cut that keeps less
  int top_k_left = 0;                       // tokens to keep in top_k_bin
  Amount mass_before_top_k_bin = 0, mass_before_first_bin = 0;

  EX_DEVICE bool is_candidate(int bin) const { return (bin >= first_bin && bin <= last_bin) || bin == top_k_bin; }
};

struct alignas(16) Tally {
  Amount counts[kBins], masses[kBins];
  Amount tile_masses[kBins];
  Cuts cuts;
  int candidates;
};

struct Scratch {
  Peak* peaks;       // [rows][kMaxPeaks]
  Tally* tallies;    // [rows], unless all are greedy
  Rank* candidates;  // [rows][vocabulary], if there is a top-k or a top-p
  int blocks;        // of a row
};

__global__ void __launch_bounds__(kThreads, kBlocksPerSm) find_peaks(const SampleParams p, const Scratch scratch) {
  __shared__ uint4 of_warp[kWarps];
  ptx::begin_kernel();
  const Piece first(p, blockIdx.y);
  const float penalty = row_setting(p.penalty, 1);
  if (p.uniform) {
    uint4* tally = reinterpret_cast<uint4*>(scratch.tallies + blockIdx.x);
    for (int i = blockIdx.y * kThreads + threadIdx.x; i < sizeof(Tally) / 16; i += gridDim.y * kThreads) tally[i] = {};
  }
  float best = -INFINITY, least = INFINITY;
  uint32_t id = first.id(0);
  for_own_tiles(p, first, [&](const Piece& piece, int) {
    float scores[kPieceSize];
    piece.scores(p, penalty, scores);
#pragma unroll
    for (int i = 0; i < kPieceSize; ++i) {
      if (scores[i] > best) best = scores[i], id = piece.id(i);
      if (scores[i] > -INFINITY) least = fminf(least, scores[i]);
    }
  });
  const Peak own = Peak{key_of(best), id, key_of(least)}.of_warp();
  const int warp = warp_index();
  if (lane_index() == 0) of_warp[warp] = {own.best_key, own.id, own.least_key, 0};
  __syncthreads();
  if (warp > 0) return;
  const uint4 other = of_warp[lane_index() % kWarps];
  const Peak peak = Peak{other.x, other.y, other.z}.of_warp();
  if (lane_index() == 0) scratch.peaks[int64_t{blockIdx.x} * kMaxPeaks + blockIdx.y] = peak;
}

// One warp for each row.
__global__ void take_largest(const SampleParams p, const Scratch scratch) {
  ptx::begin_kernel();
  const Peak peak = row_peak(scratch.peaks, scratch.blocks);
  if (lane_index() == 0) p.tokens[blockIdx.x] = peak.id;
}

// A token without mass is never drawn, and a cut among such tokens drops no other. So no pass counts them.
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) fill_bins(const SampleParams p, const Scratch scratch) {
  __shared__ Histogram counts, masses;
  counts.clear();
  masses.clear();
  ptx::begin_kernel();
  const Piece first(p, blockIdx.y);
  const Row row(p, scratch.peaks, scratch.blocks);
  if (!row.draws || !row.has_cut()) return;
  for_own_tiles(p, first, [&](const Piece& piece, int) {
    float scores[kPieceSize];
    piece.scores(p, row.penalty, scores);
#pragma unroll
    for (int i = 0; i < kPieceSize; ++i) {
      const Amount mass = row.mass(scores[i]);
      if (mass > 0 && row.top_k > 0) counts.add(row.bin(scores[i]), 1);
      if (mass > 0 && row.has_top_p()) masses.add(row.bin(scores[i]), mass);
    }
  });
  __syncthreads();
  Tally& tally = scratch.tallies[blockIdx.x];
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) {
    if (counts[bin] > 0) atomicAdd(&tally.counts[bin], counts[bin]);
    if (masses[bin] > 0) atomicAdd(&tally.masses[bin], masses[bin]);
  }
}

// All threads call it, and get the same.
EX_DEVICE Cuts find_cuts(const Row& row, const Tally& tally) {
  __shared__ Histogram counts, masses;
  for_own_bins([&](int bin) {
    counts.set(bin, tally.counts[bin]);
    masses.set(bin, tally.masses[bin]);
  });
  Cuts cuts;
  if (row.top_k > 0) {
    counts.accumulate();
    if (row.top_k < counts.total()) {
      cuts.first_bin = cuts.last_bin = cuts.top_k_bin = counts.reaching(row.top_k);
      cuts.top_k_left = row.top_k - static_cast<int>(counts.before(cuts.top_k_bin));
    }
  }
  if (row.has_top_p()) {
    masses.accumulate();
    cuts.mass_before_top_k_bin = masses.before(cuts.top_k_bin);
    cuts.first_bin = masses.reaching(row.nucleus(cuts.mass_before_top_k_bin));
    cuts.last_bin = masses.reaching(row.nucleus(masses[min(cuts.top_k_bin, kBins - 1)]));
    cuts.mass_before_first_bin = masses.before(cuts.first_bin);
  }
  return cuts;
}

// Appends the tokens of `piece` that have a bit in `chosen`. All lanes of the warp call it.
EX_DEVICE void list_candidates(const Piece& piece, const float (&scores)[kPieceSize], unsigned chosen, int* count,
                               Rank* list) {
  if (!any_lane(chosen != 0)) return;
  const int through = warp_inclusive_sum(__popc(chosen));
  const int start = lane_index() == kWarpSize - 1 ? atomicAdd(count, through) : 0;
  int place = shuffle(start, kWarpSize - 1) + through - __popc(chosen);
#pragma unroll
  for (int i = 0; i < kPieceSize; ++i) {
    if (chosen >> i & 1) list[place++] = rank_of(scores[i], piece.id(i));
  }
}

__global__ void __launch_bounds__(kThreads, kBlocksPerSm) split_tokens(const SampleParams p, const Scratch scratch) {
  ptx::begin_kernel();
  const Piece first(p, blockIdx.y);
  const Row row(p, scratch.peaks, scratch.blocks);
  if (!row.draws) return;
  Tally& tally = scratch.tallies[blockIdx.x];
  const Cuts cuts = row.has_cut() ? find_cuts(row, tally) : Cuts{};
  if (blockIdx.y == 0 && threadIdx.x == 0) tally.cuts = cuts;
  for_own_tiles(p, first, [&](const Piece& piece, int tile) {
    float scores[kPieceSize];
    piece.scores(p, row.penalty, scores);
    Amount kept = 0;
    unsigned candidates = 0;
#pragma unroll
    for (int i = 0; i < kPieceSize; ++i) {
      const Amount mass = row.mass(scores[i]);
      const int bin = row.bin(scores[i]);
      if (bin < cuts.first_bin && mass >= row.least_mass) kept += mass;
      if (mass > 0 && cuts.is_candidate(bin)) candidates |= 1u << i;
    }
    kept = warp_reduce(kept, Sum{});
    if (lane_index() == 0 && kept > 0) atomicAdd(&tally.tile_masses[tile], kept);
    list_candidates(piece, scores, candidates, &tally.candidates,
                    scratch.candidates + int64_t{blockIdx.x} * p.vocabulary);
  });
}

struct Candidates {
  const Rank* ranks;
  int count;

  // Calls body(rank) for this thread's share.
  template <typename Body>
  EX_DEVICE void for_own(Body&& body) const {
#pragma unroll 2
    for (int i = threadIdx.x; i < count; i += kThreads) body(ranks[i]);
  }

  // Going down the ranks, the one at which the sum of amount(rank) reaches `target`, without its last `tie_bits` bits.
  // Each round spreads the ranks that are left over the bins, and keeps one bin. All threads call it.
  template <typename AmountOf>
  EX_DEVICE Rank rank_reaching(Amount target, int tie_bits, Histogram& bins, AmountOf&& amount) const {
    for (Rank low = 0, high = ~Rank{0};;) {
      Rank lowest = ~Rank{0}, highest = 0;
      for_own([&](Rank rank) {
        if (rank >= low && rank <= high && amount(rank) > 0) lowest = min(lowest, rank), highest = max(highest, rank);
      });
      low = ~block_reduce(~lowest, Larger{});
      high = block_reduce(highest, Larger{});
      if (low >> tie_bits >= high >> tie_bits) return low >> tie_bits << tie_bits;
      const int shift = max(64 - __clzll(high - low) - kBinBits, 0);
      bins.clear();
      for_own([&](Rank rank) {
        if (rank >= low && rank <= high) bins.add(static_cast<int>((high - rank) >> shift), amount(rank));
      });
      bins.accumulate();
      const int bin = bins.reaching(target);
      target -= bins.before(bin);
      high -= static_cast<Rank>(bin) << shift;
      low = high - min(high - low, (Rank{1} << shift) - 1);
    }
  }
};

// The lowest rank that top-k and top-p keep. All threads call it.
EX_DEVICE Rank lowest_kept_rank(const Row& row, const Cuts& cuts, const Candidates& candidates, Histogram& bins) {
  Rank lowest = 0;
  Amount kept = cuts.mass_before_top_k_bin;
  if (cuts.top_k_bin < kBins) {
    const auto in_bin = [&](Rank rank) -> Amount { return row.bin(score_of(rank)) == cuts.top_k_bin; };
    lowest = candidates.rank_reaching(cuts.top_k_left, kTokenIdBits, bins, in_bin);
    if (row.has_top_p()) {
      Amount own = 0;
      candidates.for_own([&](Rank rank) { own += in_bin(rank) && rank >= lowest ? row.mass(score_of(rank)) : 0; });
      kept += block_reduce(own, Sum{});
    }
  }
  if (!row.has_top_p()) return lowest;
  return candidates.rank_reaching(row.nucleus(kept) - cuts.mass_before_first_bin, 0, bins, [&](Rank rank) {
    return row.bin(score_of(rank)) <= cuts.last_bin ? row.mass(score_of(rank)) : 0;
  });
}

// One block for each row.
__global__ void __launch_bounds__(kThreads, 1) draw_token(const SampleParams p, const Scratch scratch) {
  __shared__ Histogram search, tiles;
  ptx::begin_kernel();
  const Tally& tally = scratch.tallies[blockIdx.x];
  const Cuts cuts = tally.cuts;
  const Candidates candidates{scratch.candidates + int64_t{blockIdx.x} * p.vocabulary, tally.candidates};
  const float uniform = row_setting(p.uniform, 0);
  Amount tile_masses[kBinsPerThread];
#pragma unroll
  for (int i = 0; i < kBinsPerThread; ++i) tile_masses[i] = tally.tile_masses[i * kThreads + threadIdx.x];
  const Row row(p, scratch.peaks, scratch.blocks);
  if (!row.draws) {
    if (threadIdx.x == 0) p.tokens[blockIdx.x] = row.largest;
    return;
  }
#pragma unroll
  for (int i = 0; i < kBinsPerThread; ++i) tiles.set(i * kThreads + threadIdx.x, tile_masses[i]);
  __syncthreads();

  const Rank lowest = lowest_kept_rank(row, cuts, candidates, search);
  const auto kept_mass = [&](Rank rank) {
    const Amount mass = row.mass(score_of(rank));
    return rank >= lowest && mass >= row.least_mass ? mass : 0;
  };
  candidates.for_own([&](Rank rank) {
    if (const Amount mass = kept_mass(rank)) tiles.add(id_of(rank) / kTileSize, mass);
  });
  tiles.accumulate();
  const double passed = static_cast<double>(fminf(fmaxf(uniform, 0), 1)) * static_cast<double>(tiles.total());
  Amount target = min(static_cast<Amount>(passed) + 1, tiles.total());
  const int tile = tiles.reaching(target);
  target -= tiles.before(tile);

  const Piece piece(p, tile);
  float scores[kPieceSize];
  piece.scores(p, row.penalty, scores);
  Amount through[kPieceSize];
#pragma unroll
  for (int i = 0; i < kPieceSize; ++i) {
    through[i] = (i > 0 ? through[i - 1] : 0) + kept_mass(rank_of(scores[i], piece.id(i)));
  }
  for_own_bins([&](int bin) { search.set(bin, bin % kBinsPerThread == 0 ? through[kPieceSize - 1] : 0); });
  search.accumulate();
  const int bin = search.reaching(target);
  if (bin / kBinsPerThread != threadIdx.x) return;
  int place = 0;
#pragma unroll
  for (int i = 0; i < kPieceSize - 1; ++i) place += search.before(bin) + through[i] < target;
  p.tokens[blockIdx.x] = min(piece.id(place), p.vocabulary - 1);
}

bool may_cut(const SampleParams& p) { return p.uniform && (p.top_k || p.top_p); }
int64_t peak_bytes(const SampleParams& p) { return int64_t{p.rows} * kMaxPeaks * sizeof(Peak); }
int64_t tally_bytes(const SampleParams& p) { return p.uniform ? p.rows * sizeof(Tally) : 0; }

}  // namespace
}  // namespace sampling

int64_t sample_scratch_bytes(const SampleParams& p) {
  using namespace sampling;
  return peak_bytes(p) + tally_bytes(p) + (may_cut(p) ? int64_t{p.rows} * p.vocabulary * sizeof(Rank) : 0);
}

void launch_sample(const SampleParams& p, void* memory, const Stream& stream) {
  using namespace sampling;
  const int most_blocks = std::min(ceil_div(p.vocabulary, kTileSize), kMaxPeaks);
  char* const start = static_cast<char*>(memory);
  const Scratch scratch{reinterpret_cast<Peak*>(start), reinterpret_cast<Tally*>(start + peak_bytes(p)),
                        reinterpret_cast<Rank*>(start + peak_bytes(p) + tally_bytes(p)),
                        std::clamp(kBlocksPerSm * stream.device.sm_count / p.rows, 1, most_blocks)};
  const LaunchShape pass{dim3(p.rows, scratch.blocks), dim3(kThreads)};
  launch(find_peaks, pass, stream, p, scratch);
  if (!p.uniform) return launch(take_largest, {dim3(p.rows), dim3(kWarpSize)}, stream, p, scratch);
  if (may_cut(p)) launch(fill_bins, pass, stream, p, scratch);
  launch(split_tokens, pass, stream, p, scratch);
  launch(draw_token, {dim3(p.rows), dim3(kThreads)}, stream, p, scratch);
}

}  // namespace ex
