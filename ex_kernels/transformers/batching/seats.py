"""Which requests are in the cache, and how many pages each may count on."""

from __future__ import annotations

from typing import NamedTuple

from ex_kernels.transformers.generation.pages import count_pages


class Span(NamedTuple):
    """One request's positions in a batch."""

    seat: int
    start: int
    end: int
    ids: list[int] | None  # None stands for the token that was last chosen, which the host may not know yet
    chooses: bool  # whether the prompt has ended, so that a token follows


class Seats:
    """A running request has a seat: its row in the block tables, and in whatever else the device keeps for it."""

    def __init__(self, count: int, pages: int, longest: int) -> None:
        """Sliding windows are counted as if they kept every token. One sequence has at most `longest` tokens."""
        self.count, self.pages, self.longest = count, pages, longest
        self.free_pages = pages
        self.taken: dict[str, int] = {}  # by request
        self._free = list(reversed(range(count)))
        self._held = [0] * count

    def reserve(self, request: str, length: int) -> bool:
        """Whether the request may grow to `length` tokens. If so, it has a seat and the pages."""
        seat = self.taken.get(request)
        more = count_pages(length) - (0 if seat is None else self._held[seat])
        if length > self.longest or more > self.free_pages or (seat is None and not self._free):
            return False
        if seat is None:
            seat = self.taken[request] = self._free.pop()
        self._held[seat] += more
        self.free_pages -= more
        return True

    def release(self, request: str) -> int | None:
        """The seat that it had."""
        if (seat := self.taken.pop(request, None)) is not None:
            self.free_pages += self._held[seat]
            self._held[seat] = 0
            self._free.append(seat)
        return seat
