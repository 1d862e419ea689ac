"""Threads on their own streams make mixed calls, with refusals and a failed allocation among them."""

import contextlib
import gc
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cases import BAD_CALLS, CASES
from support import Maker, tier

THREADS = 4


def as_bytes(tensor):
    return tensor.contiguous().flatten().view(torch.uint8)


def run_on_copies(case, arguments):
    written = {name: arguments[name].clone() for name in case.written if arguments.get(name) is not None}
    return [as_bytes(result) for result in case.run(arguments | written)]


def run_out_of_memory(device):
    column = torch.ones(2**20, 8, dtype=torch.float16, device=device)
    with pytest.raises(RuntimeError, match="out of memory"):
        torch.ops.ex.hgemm(column, column.T)  # 2 TiB


def work(device, seed, calls, good, bad):
    """Returns the cases whose bits ever changed. Nothing waits for the GPU until the end."""
    on_gpu, choose = device.type == "cuda", random.Random(seed)
    with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext(), torch.inference_mode():
        changed = [torch.zeros((), dtype=torch.bool, device=device) for _ in good]
        for turn in range(calls):
            if on_gpu and turn == calls // 2:
                run_out_of_memory(device)
            elif choose.random() < 0.1:
                call, arguments = choose.choice(bad)
                with pytest.raises(RuntimeError) as refusal:
                    call.case.overload(**arguments)
                assert call.message in str(refusal.value)
            else:
                index = choose.randrange(len(good))
                case, arguments, expected = good[index]
                for result, bits in zip(run_on_copies(case, arguments), expected, strict=True):
                    changed[index] |= (result != bits).any()
        return [str(case) for (case, _, _), flag in zip(good, changed, strict=True) if flag]


@pytest.mark.slow
def test_mixed_calls_from_threads_keep_their_bits_and_leak_nothing(device):
    inputs = [(case, case.seeded(device, seed)) for case in CASES for seed in range(2)]
    good = [(case, arguments, run_on_copies(case, arguments)) for case, arguments in inputs]
    bad = [(call, call.build(Maker(device))) for call in BAD_CALLS if not call.bad_value]
    uses_torch = tier(device) in ("torch", "portable")
    calls = 400 if uses_torch else 10_000

    def memory_in_use():
        if uses_torch:
            return 0  # cuBLAS keeps a workspace for each stream
        gc.collect()
        torch.cuda.synchronize()
        return torch.cuda.memory_allocated()

    before = memory_in_use()
    with ThreadPoolExecutor(THREADS) as pool:
        jobs = [pool.submit(work, device, seed, calls // THREADS, good, bad) for seed in range(THREADS)]
    assert [job.result() for job in jobs] == [[]] * THREADS
    assert memory_in_use() == before
