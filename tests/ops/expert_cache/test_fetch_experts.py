"""fetch_experts against a cache that is kept in plain Python, and the host memory that it reads."""

import pytest
import torch

import ex_kernels
from support import Maker, tier
from support.graphs import capture

UNTOUCHED = 255


class Trial:
    """The op's tensors, beside the time of each line's last use."""

    def __init__(self, device, experts, lines, parts):
        self.make, self.parts, size = Maker(device), parts, sum(parts)
        self.host, self.store = (t.view(experts, size) for t in ex_kernels.map_host_memory(experts * size, device))
        self.host.random_(0, UNTOUCHED, generator=torch.Generator().manual_seed(0))
        self.out = self.make.full(UNTOUCHED, experts * size, dtype=torch.uint8)
        self.cache = self.make.full(UNTOUCHED, lines, size, dtype=torch.uint8)
        self.table, self.counts = self.make.full(-1, 2, lines, dtype=torch.int32), self.make.ints([0, 0], torch.int64)
        self.part_sizes = self.make.ints(parts)
        self.held, self.last_use, self.time, self.reads = [-1] * lines, [0] * lines, 0, [0, 0]

    def fetch(self, ids):
        self.out.fill_(UNTOUCHED)
        ex_kernels.fetch_experts(self.out, self.cache, self.table, self.counts, self.store, self.part_sizes, ids)

    def check(self, ids):
        named = sorted(set(ids.flatten().tolist()) & set(range(len(self.host))))
        self.time += 1
        line_of = {expert: line for line, expert in enumerate(self.held)}
        for expert in named:
            self.reads[expert not in line_of] += 1
            if expert in line_of:
                self.last_use[line_of[expert]] = self.time
        for expert in named:
            if expert not in line_of and (oldest := min(self.last_use, default=self.time)) < self.time:
                line = self.last_use.index(oldest)
                self.held[line], self.last_use[line] = expert, self.time
        expected = torch.full_like(self.host, UNTOUCHED)
        expected[named] = self.host[named]
        assert torch.equal(self.out.cpu(), torch.cat([part.flatten() for part in expected.split(self.parts, 1)]))
        assert (self.table[0].tolist(), self.counts.tolist()) == (self.held, self.reads)
        full = [line for line, expert in enumerate(self.held) if expert >= 0]
        assert torch.equal(self.cache.cpu()[full], self.host[[self.held[line] for line in full]])

    def run(self, ids):
        self.fetch(ids)
        self.check(ids)


@pytest.mark.sanitize
@pytest.mark.parametrize("lines", [0, 1, 11, 37])
def test_least_recently_used_experts_leave(device, lines):
    trial = Trial(device, 37, lines, [33008, 0, 16, 4112])
    for tokens in (1, 1, 2, 1, 9, 1, 3, 300, 1, 1, 2):
        trial.run(trial.make.integers(0, 37, tokens, 4))
    assert (trial.reads[0] > 0) == (lines > 0)


def test_an_id_out_of_range_names_no_expert(device):
    trial = Trial(device, 5, 2, [32])
    trial.run(trial.make.ints([[-1, 5, 2**32 + 1, 3]], torch.int64))
    assert trial.held == [3, -1]


@pytest.mark.sanitize
def test_a_wild_table_counts_as_empty(device):
    trial = Trial(device, 5, 3, [32])
    trial.table.copy_(trial.make.ints([[5, -7, 2**31 - 1], [2**31 - 1, -(2**31), 0]]))
    trial.run(trial.make.ints([[4, 0, 2]]))


def test_the_most_experts_and_parts(device):
    trial = Trial(device, 4096, 3000, [16] * (32 if device.type == "cuda" else 1))
    for tokens in (400, 8, 400):
        trial.run(trial.make.integers(0, 4096, tokens, 8))


def test_experts_of_a_real_size(cuda):
    trial = Trial(cuda, 24, 12, [1572864, 786432, 49152, 24576])
    for tokens in (1, 1, 1, 8):
        trial.run(trial.make.integers(0, 24, tokens, 8))


def test_a_graph_fetches_from_host_memory(cuda):
    if tier(cuda) == "torch":
        pytest.skip("the torch tier synchronises")
    trial = Trial(cuda, 16, 6, [40000, 32])
    ids = trial.make.integers(0, 16, 1, 4)
    trial.run(ids)
    graph, _ = capture(lambda: trial.fetch(ids))
    for _ in range(12):
        ids.copy_(trial.make.integers(0, 16, 1, 4))
        graph.replay()
        trial.check(ids)


def test_mapped_memory_is_pinned_while_it_lives_and_takes_none_of_the_gpu(cuda):
    before = torch.cuda.memory_allocated()
    host, mapped = ex_kernels.map_host_memory(3 * 2**20 + 5, cuda)
    assert (mapped.device, mapped.shape, torch.cuda.memory_allocated()) == (cuda, host.shape, before)
    host[-3:] = 7
    assert host.is_pinned()
    assert mapped[-4:].int().tolist() == [0, 7, 7, 7]
    del mapped
    assert not host.is_pinned()


@pytest.mark.parametrize(
    ("arguments", "message"), [((0, "cpu"), "nbytes has value 0"), ((16, "meta"), "device has value meta")]
)
def test_mapping_refuses(arguments, message):
    with pytest.raises(RuntimeError, match=f"^map_host_memory: {message}, but needs"):
        ex_kernels.map_host_memory(*arguments)
