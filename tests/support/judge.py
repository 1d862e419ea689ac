"""Comparisons whose failures say where the wrong values are."""

import torch


def _where(wrong, *columns):
    rows = wrong.nonzero().flatten()
    lines = [f"{len(rows)} of {len(wrong)} are wrong, from {rows[0]} to {rows[-1]}: {rows[:24].tolist()}"]
    lines += [f"{name}: {values[rows[:6]].tolist()}" for name, values in columns]
    return "\n".join(lines)


def assert_rows_close(result, answer, plain=None, floor=1.0):
    """Each row's error is at most twice that of `plain`, plus `floor` epsilons of the row's size.

    `answer` is float64. `plain` is what plain PyTorch gives in the result's dtype; the default is the rounded answer.
    A row that should be zero must be exactly zero, and zeros never pass for a row that should not be.
    """
    assert result.shape == answer.shape
    assert answer.dtype == torch.float64
    if result.numel() == 0:
        return
    info = torch.finfo(result.dtype)
    plain = answer.to(result.dtype) if plain is None else plain
    got, want, plain = (t.to(answer.device).double().reshape(-1, answer.shape[-1]) for t in (result, answer, plain))
    size, error = want.norm(dim=1), (got - want).norm(dim=1)
    epsilon = max(info.eps, 3e-6)  # float32 sums differ by their order, which the BLAS picks for each processor
    allowed = 2 * (plain - want).norm(dim=1).nan_to_num(0.0, 0.0) + floor * epsilon * size
    rounding = (want.to(result.dtype).double() - want).norm(dim=1)  # all of the size, in a row that underflows
    wrong = ~(error <= torch.minimum(allowed, size / 2 + rounding))
    if wrong.any():
        row = int(wrong.nonzero()[0])
        misses = (got[row] - want[row]).abs()
        columns = _where(~(misses < misses.nan_to_num(0.0).max() / 4), ("got", got[row]), ("want", want[row]))
        rows = _where(wrong, ("error", error), ("allowed", allowed), ("size", size))
        raise AssertionError(f"shape {list(answer.shape)}, rows: {rows}\ncolumns of row {row}: {columns}")


def without_nan(tensor):
    if tensor.element_size() == 1:  # CUDA's nan_to_num takes no 8-bit float
        return tensor.float().nan_to_num().to(tensor.dtype)
    return tensor.nan_to_num()


def assert_agree(results, others):
    """Two runs of an op that may sum in different orders. Poison must be in the same places."""
    for result, other in zip(results, others, strict=True):
        if result.is_floating_point():
            assert result.dtype == other.dtype
            assert_same_bits(result.isnan(), other.isnan())
            assert_rows_close(without_nan(result), without_nan(other).double(), floor=3)
        else:
            assert_same_bits(result.long(), other.long())


def assert_same_bits(result, expected):
    """For two tensors or two sequences of tensors. NaN equals NaN."""
    if not isinstance(result, torch.Tensor):
        for pair in zip(result, expected, strict=True):
            assert_same_bits(*pair)
        return
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[result.element_size()]
    got, want = result.flatten(), expected.to(result.device).flatten()
    wrong = got.view(bits) != want.view(bits)
    if wrong.any():
        raise AssertionError(f"shape {list(result.shape)}, elements: {_where(wrong, ('got', got), ('want', want))}")
