"""What a decoder layer is given: packed tokens, and a way to their past.

transformers' forward pass and our decode loop each build a `Batch`, and no layer knows which one did.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from torch import Tensor


class KeysAndValues(NamedTuple):
    """What an attention layer remembers of each token. A query sees the last `window` keys, or all if that is 0."""

    heads: int
    key_size: int
    value_size: int
    window: int = 0
    scales: tuple[float, float] | None = None  # of keys and values, if a cache of ours is to hold them in 8 bits


class Latents(NamedTuple):
    """What a latent attention layer remembers of each token: one row, whose last numbers are turned by rotary."""

    rank: int
    rotary_size: int


class Recurrence(NamedTuple):
    """What a delta rule layer remembers of each sequence."""

    conv_channels: int
    conv_width: int
    heads: int
    key_size: int
    value_size: int


Memory = KeysAndValues | Latents | Recurrence


class Slots(NamedTuple):
    """Where the new tokens' keys and values go, as `reshape_and_cache` takes it."""

    keys: Tensor
    values: Tensor
    slots: Tensor


class Pages(NamedTuple):
    """All that a layer's queries may see, the new tokens included, as the attention ops take it."""

    keys: Tensor  # [pages, heads, page_size, D]; latents are [pages, page_size, rank + rotary_size]
    values: Tensor | None  # None for latents
    tables: Tensor  # [B, pages of a sequence]
    lengths: Tensor  # [B]
    offsets: Tensor | None  # [B + 1], the running sum of the lengths; may be None if each sequence has one new token
    longest: int  # a bound on the lengths
    starts: Tensor | None = None  # [B], each sequence's first key after its left padding


class States(NamedTuple):
    """As `causal_conv1d` and `gated_delta_rule` take them."""

    conv: Tensor  # [slots, conv_channels, conv_width]
    recurrent: Tensor  # float32 [slots, heads, key_size, value_size]
    ids: Tensor  # [B]


class Past(Protocol):
    """A cache, as one batch sees it. `layer` is the layer's index in the model."""

    def append(self, layer: int, key: Tensor, value: Tensor, prepare: Callable[[Slots | None], None]) -> Pages:
        """Adds `key` and `value`, `[T, heads, D]`. It first calls `prepare` once, which finishes them in place.

        Given slots, `prepare` also writes them there, in the same launch.
        """

    def append_latents(self, layer: int, rows: Tensor) -> Pages:
        """Adds `rows`, `[T, rank + rotary_size]`, which have the values that transformers' own layer would cache."""

    def states(self, layer: int, memory: Recurrence) -> AbstractContextManager[States]:
        """The layer updates them in place, inside the block. A new sequence's are zero."""


class Batch(NamedTuple):
    """Sequence i owns tokens `offsets[i]` to `offsets[i + 1]`. The tensors are on the layer's device."""

    offsets: Tensor  # [B + 1]
    longest: int  # a bound on a sequence's new tokens; if 1, each sequence has just one
    positions: Tensor  # [T], each token's row in `angles`
    angles: Mapping[str, Tensor]  # by a layer's `rotary` name: [positions, R], R/2 cosines and then R/2 sines
    past: Past
    padding: Tensor | None = None  # bool [T], the tokens of left padding; our own loop has none
    last: Tensor | None = None  # [B], each sequence's last token, if a layer is to return only those rows


class Residual(NamedTuple):
    """The residual stream between two blocks: `total + scale * (update + extra)`, which the next norm adds up."""

    update: Tensor  # [T, H], in the model's dtype
    total: Tensor | None = None  # float32
    extra: Tensor | None = None  # like `update`
    scale: float = 1.0
