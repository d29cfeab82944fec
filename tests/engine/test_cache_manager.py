"""The host's bookkeeping of pages, without a device."""

import numpy as np

from jaxspec.cache_plan import CachePlan
from jaxspec.engine.cache_manager import CacheManager


def manager(pages, windows=(None,), snapshots=None):
    return CacheManager(
        CachePlan(2, 1024, 8, 64, pages, windows, snapshots or pages, False), 17, False
    )


def prefill(cache, tokens, slot=0):
    """Return how many tokens were cached, and the most pages of the last pool that the slot held."""
    job = cache.describe(np.array(tokens, np.int32), False)
    assert cache.admit(slot, job, len(tokens))
    cached, most = job.done, 0
    while job.done < len(tokens):
        assert cache.next_chunk(slot, job)
        cache.end_pass()
        most = max(most, np.count_nonzero(cache.tables[slot, -1]))
    cache.release(slot)
    return cached, most


def test_whole_chunks_are_reused_if_all_before_them_are_equal():
    cache = manager(16)
    prefill(cache, [1] * 200)
    prompts = [1] * 200, [1] * 192, [1] * 127 + [2] * 80, [2] + [1] * 199
    assert [prefill(cache, ids)[0] for ids in prompts] == [192, 192, 64, 0]


def test_the_least_recently_used_prompt_is_evicted_from_its_end():
    cache = manager(16)
    for token in (1, 2, 1):
        prefill(cache, [token] * 448)
    prefill(cache, [3] * 256)
    assert prefill(cache, [1] * 128)[0] == 128
    assert [prefill(cache, [token] * 448)[0] for token in (1, 2)] == [448, 320]


def test_a_sliding_layer_holds_only_its_window_and_is_still_reused():
    cache = manager(40, windows=(None, 100))
    assert [pool.size for pool in cache.pools] == [40, 16]
    assert prefill(cache, [1] * 1000) == (0, 4)
    prefill(
        cache, [2] * 1000
    )  # whose early pages pass through the pool without evicting the first's last
    assert prefill(cache, [1] * 1000 + [5] * 20)[0] == 960


def test_large_snapshots_are_kept_at_a_prompts_end_and_where_prompts_part():
    cache = manager(32, snapshots=4)
    turns = [prefill(cache, [1] * 128 + [token] * 150)[0] for token in (2, 3, 4)]
    assert turns == [0, 0, 128]
    assert prefill(cache, [1] * 128 + [4] * 300)[0] == 256


def test_a_prompt_waits_until_there_is_room_for_it_and_for_the_others_to_grow():
    cache = manager(16)
    assert cache.admit(0, cache.describe(np.zeros(640, np.int32), False), 1024)
    cache.grow(0, 640)
    fits = [cache.admit(1, cache.describe(np.ones(n, np.int32), False), n) for n in (384, 320)]
    assert fits == [False, True]
