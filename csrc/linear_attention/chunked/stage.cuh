// One chunk's operands in the scan's shared memory, and their ways in and out.
#pragma once

#include "linear_attention/chunked/layout.cuh"

namespace ex::linear_attention {

constexpr int kScanColumns = 64;  // of the state, in one block: 16 for each warp
constexpr int kScanThreads = kScanColumns / 16 * kWarpSize;

// One head of one sequence, and kScanColumns of its state.
struct ScanWork {
  Span span;
  int head, first_column;
};

// Rows are tokens. Keys and queries lie in panels of 64 columns, as wgmma needs them.
template <typename Shape>
struct Stage {
  using Panel = SharedTile<64>;
  using Square = SharedTile<Shape::kTokens>;
  static constexpr int kPanels = Shape::kKeySize / 64, kPanelBytes = Shape::kTokens * Panel::kRowBytes;
  static constexpr int kSquareBytes = Shape::kTokens * Square::kRowBytes;
  static constexpr int kValues = 2 * kPanels * kPanelBytes, kScores = kValues + kPanelBytes;
  static constexpr int kSolver = kScores + kSquareBytes, kRemainder = kSolver + kSquareBytes;
  static constexpr int kFactors = kRemainder + kSquareBytes;
  static constexpr int kBytes = kFactors + Shape::kTokens * sizeof(TokenFactors);
  static_assert(Shape::kTier != 90 || kBytes % 1024 == 0, "wgmma's tiles start on 1024-byte boundaries");

  char* data;
  int key_size;

  // Whether wide keys have ended before this block of 16 columns. The branch also keeps ptxas from starting so many
  // products at once that it spills.
  EX_DEVICE bool keys_end_before(int block) const { return kPanels > 2 && block % 4 == 0 && 16 * block >= key_size; }

  EX_DEVICE uint32_t address(int offset) const { return ptx::shared_address(data) + offset; }
  EX_DEVICE Panel keys(int panel) const { return {address(panel * kPanelBytes)}; }
  EX_DEVICE Panel queries(int panel) const { return keys(kPanels + panel); }
  EX_DEVICE Panel values() const { return {address(kValues)}; }  // the outputs take their place
  EX_DEVICE Square scores() const { return {address(kScores)}; }
  EX_DEVICE Square solver() const { return {address(kSolver)}; }
  EX_DEVICE Square solver_remainder() const { return {address(kRemainder)}; }
  EX_DEVICE const TokenFactors& factors(int token) const {
    return reinterpret_cast<const TokenFactors*>(data + kFactors)[token];
  }

  // A warp's block of 16 columns by 16 tokens, transposed: as pairs in the order of its accumulators.
  EX_DEVICE void load_values(uint32_t (&pairs)[4], int first_token, int first_column) const {
    if constexpr (Shape::kTier >= 75) {
      ptx::load_matrices<true>(pairs, matrix_row(first_token, first_column));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[i] = element(first_token, first_column, 2 * i) | element(first_token, first_column, 2 * i + 1) << 16;
      }
    }
  }

  EX_DEVICE void store_outputs(const uint32_t (&pairs)[4], int first_token, int first_column) const {
    if constexpr (Shape::kTier == 90) {
      ptx::store_matrices<true>(matrix_row(first_token, first_column), pairs);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) element(first_token, first_column, i) = pairs[i / 2] >> (i % 2 * 16);
    }
  }

 private:
  EX_DEVICE uint32_t matrix_row(int first_token, int first_column) const {
    const int lane = lane_index();
    return values().block_chunk(first_token, first_column, lane % 8 + lane / 16 * 8, lane / 8 % 2);
  }

  EX_DEVICE uint16_t& element(int first_token, int first_column, int accumulator) const {
    const uint32_t column = first_column + Shape::WarpMma::row(accumulator / 2 % 2);
    const uint32_t in_eight =
        Panel{kValues}.chunk(Shape::WarpMma::column(accumulator % 2), column / 8) + column % 8 * 2;
    return *reinterpret_cast<uint16_t*>(data + in_eight + (first_token + accumulator / 4 * 8) * Panel::kRowBytes);
  }
};

// Moves chunks in pieces of 16 bytes, with kScanThreads threads. A thread stores the outputs from the same places that
// it fills with values, so no barrier lies between the two.
template <typename Shape>
class ChunkMover {
  using T = typename Shape::Element;
  using Tiles = Stage<Shape>;
  static constexpr int kTokens = Shape::kTokens, kPanelTurns = kTokens * 8 / kScanThreads;
  static constexpr int kSquareLanes = kTokens / 8, kSquareTurns = kTokens * kSquareLanes / kScanThreads;

 public:
  static constexpr int kPieces = (2 * Tiles::kPanels + 1) * kPanelTurns + 3 * kSquareTurns + 1;  // of one thread

  EX_DEVICE ChunkMover(const DeltaRuleParams& p, const ChunkScratch& scratch, const ScanWork& work)
      : p_(p), scratch_(scratch), work_(work), key_head_(work.head / (p.value_heads / p.key_heads)) {}

  // Calls move(number, shared address, source, valid) for each of this thread's pieces. One that is not valid is zero.
  template <typename Move>
  EX_DEVICE void for_each_piece(const Tiles& stage, int begin, Move&& move) const {
    begin = __shfl_sync(kAllLanes, begin, 0);  // or the compiler would keep a running pointer for each piece, and spill
    const int count = work_.span.end - begin, piece = thread() % 8;
    const T* const keys = reinterpret_cast<const T*>(scratch_.keys) +
                          (int64_t{key_head_} * p_.batch.tokens + begin) * Shape::kKeySize + piece * 8;
    const char* const records =
        scratch_.records + (int64_t{work_.head} * p_.batch.tokens + begin) * Shape::kRecordBytes;
    int number = 0;
#pragma unroll
    for (int turn = 0; turn < kPanelTurns; ++turn) {
      const int row = panel_row(turn);
      const T* const query = p_.query.head<T>(begin + row, key_head_, 0) + piece * 8;
#pragma unroll
      for (int panel = 0; panel < Tiles::kPanels; ++panel) {
        move(number++, stage.keys(panel).chunk(row, piece), keys + row * Shape::kKeySize + panel * 64, row < count);
        move(number++, stage.queries(panel).chunk(row, piece), query + panel * 64,
             row < count && panel * 64 + piece * 8 < p_.key_size);
      }
      move(number++, stage.values().chunk(row, piece), p_.value.head<T>(begin + row, work_.head, 0) + column(),
           row < count && column() < p_.value_size);
    }
#pragma unroll
    for (int turn = 0; turn < kSquareTurns; ++turn) {
      const int row = thread() / kSquareLanes + turn * (kScanThreads / kSquareLanes), across = thread() % kSquareLanes;
      const char* const source = records + row * Shape::kRecordBytes + across * 16;
      move(number++, stage.scores().chunk(row, across), source, row < count && across / 2 <= row / 16);
      move(number++, stage.solver().chunk(row, across), source + Shape::kSolverOffset,
           row < count && across / 2 >= row / 16);
      move(number++, stage.solver_remainder().chunk(row, across),
           records + row * Shape::kRecordBytes + Shape::kRemainderOffset + across % 2 * 16,
           row < count && across / 2 == row / 16);
    }
    if (const int row = thread(); row < kTokens) {
      move(number, stage.address(Tiles::kFactors + row * sizeof(TokenFactors)),
           records + row * Shape::kRecordBytes + Shape::kFactorsOffset, row < count);
    }
  }

  EX_DEVICE void store_outputs(const Tiles& stage, int begin) const {
    uint4 pieces[kPanelTurns];
#pragma unroll
    for (int turn = 0; turn < kPanelTurns; ++turn) {
      pieces[turn] = ptx::load_shared(stage.values().chunk(panel_row(turn), thread() % 8));
    }
#pragma unroll
    for (int turn = 0; turn < kPanelTurns; ++turn) {
      const int token = begin + panel_row(turn);
      ptx::store_global(p_.out.head<T>(token, work_.head, 0) + column(), pieces[turn],
                        token < work_.span.end && column() < p_.value_size);
    }
  }

 private:
  static EX_DEVICE uint32_t thread() { return threadIdx.x % kScanThreads; }
  static EX_DEVICE int panel_row(int turn) { return thread() / 8 + turn * (kScanThreads / 8); }
  EX_DEVICE int column() const { return work_.first_column + thread() % 8 * 8; }

  const DeltaRuleParams& p_;
  const ChunkScratch& scratch_;
  const ScanWork work_;
  const int key_head_;
};

}  // namespace ex::linear_attention
