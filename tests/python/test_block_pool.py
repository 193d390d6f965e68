import random
from collections import Counter

import numpy as np
import pytest

import octavo


def cached_pool(blocks, **options):
    return octavo.BlockPool(octavo.CacheLayout(blocks, 4), prefix_cache=True, **options)


def prefill(pool, request, tokens, hybrid=False):
    hit = pool.admit(request, tokens)
    assert pool.reserve(request, len(tokens) - hit)
    if hybrid:
        pool.state_step([request], [len(tokens) - hit])
    pool.commit(request, tokens[hit:])
    return hit


def serve(pool, tokens, hybrid=False):
    hit = prefill(pool, -1, tokens, hybrid)
    pool.free(-1)
    return hit


@pytest.fixture
def pool():
    return octavo.BlockPool(octavo.CacheLayout(kv_blocks=4, kv_block_size=16))


def test_a_request_from_start_to_end(pool):
    assert pool.admit(7, range(20)) == 0
    assert pool.table([7]).shape == (1, 0)
    assert pool.reserve(7, 20)
    pool.commit(7, range(20))
    pool.admit(-1, [5])
    assert pool.reserve(-1, 1)
    assert pool.table([-1, 7]).tolist() == [[2, 4], [0, 1]]

    assert not pool.reserve(7, 29)
    assert pool.free_blocks == 1
    assert pool.reserve(7, 28)
    pool.truncate(7, 16)
    assert pool.table([7]).tolist() == [[0]]
    pool.free(7)
    pool.free(-1)
    assert pool.free_blocks == 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.admit(1, [1]), "request 1 is in the pool already"),
        (lambda p: p.fork(1, 1), "request 1 is in the pool already"),
        (lambda p: p.fork(2, 3), "request 2 is not in the pool"),
        (lambda p: p.admit(2, []), "the number of tokens is 0"),
        (lambda p: p.release_before(1, 1), "n is 1, but must be from 0 to 0"),
        (lambda p: p.reserve(2, 1), "request 2 is not in the pool"),
        (lambda p: p.reserve(1, -1), "n is -1"),
        (lambda p: p.commit(1, range(17)), "is 17, but must be from 0 to 16"),
        (lambda p: p.truncate(1, 1), "n is 1, but must be from 0 to 0"),
        (lambda p: p.free(2), "request 2 is not in the pool"),
        (lambda p: p.table([1, 2]), "request 2 is not in the pool"),
        (lambda p: p.admit(2, [1], limit=-1), "limit is -1"),
        (lambda p: p.lookup([]), "the number of tokens is 0"),
        (lambda p: p.state_step([1], [1]), "the pool has no state slots"),
        (lambda p: cached_pool(4, window=0), "window is 0"),
        (
            lambda p: cached_pool(4, state_slots=2, speculate=2),
            "one request needs 1 . speculate, 3",
        ),
    ],
)
def test_misuse_changes_nothing(pool, call, message):
    pool.admit(1, [1])
    pool.reserve(1, 1)
    with pytest.raises(ValueError, match=message):
        call(pool)
    assert (pool.table([1]).tolist(), pool.free_blocks) == ([[0]], 3)


def test_no_page_is_lost_or_owned_twice():
    rng = random.Random(0)
    pool, lengths = octavo.BlockPool(octavo.CacheLayout(40, 4)), {}
    for _ in range(3000):
        request, n, action = rng.randrange(8), rng.randrange(30), rng.random()
        if request not in lengths:
            lengths[request] = pool.admit(request, [0])
        elif action < 0.1:
            pool.free(request)
            del lengths[request]
        elif action < 0.3:
            lengths[request] = min(n, lengths[request])
            pool.truncate(request, lengths[request])
        elif pool.reserve(request, n):
            pool.commit(request, range(n))
            lengths[request] += n
        table = pool.table(list(lengths))
        assert (table != 40).sum(1).tolist() == [-(-n // 4) for n in lengths.values()]
        assert len(set(table[table != 40])) == (table != 40).sum() == 40 - pool.free_blocks


def test_a_window_needs_only_the_pages_under_it(pool):
    pool.admit(0, range(1000))
    for end in range(10, 1001, 10):
        assert pool.reserve(0, 10)
        pool.commit(0, range(10))
        pool.release_before(0, max(end - 32, 0))
    [row] = pool.table([0]).tolist()
    assert row[:60] == [4] * 60
    assert len(set(row[60:]) - {4}) == 3 == 4 - pool.free_blocks
    with pytest.raises(ValueError, match="n is 959, but must be from 960 to 1000"):
        pool.truncate(0, 959)
    pool.free(0)
    assert pool.free_blocks == 4


def test_a_shared_page_gives_the_answers_of_a_cold_prefill():
    layout = octavo.CacheLayout(4, 16, kernel_block_size=8)
    pool = octavo.BlockPool(layout, prefix_cache=True)
    spec = octavo.AttentionSpec(q_heads=1, kv_heads=1, head_dim=8, block_size=8, dtype="float32")
    plan = octavo.Plan(
        spec, num_blocks=layout.live_blocks, max_tokens=16, max_seqs=2, max_kv_len=18
    )
    scratch = np.empty(plan.scratch_bytes, np.uint8)
    k_cache, v_cache = np.full((2, layout.kernel_blocks, 8, 1, 8), np.nan, np.float32)

    def step(requests, start, end):
        positions = np.tile(np.arange(start, end, dtype=np.float32), len(requests))
        v = np.repeat(positions, 8).reshape(-1, 1, 8)
        lens = [end - start] * len(requests), [end] * len(requests)
        binding = plan.bind(scratch, octavo.Batch(*lens, pool.table(requests)))
        binding.append(0 * v, v, k_cache, v_cache)
        out = np.empty_like(v)
        binding.run(0 * v, k_cache, v_cache, out=out)
        return out[:, 0, 0]

    prefill(pool, 0, range(16))
    step([0], 0, 16)
    shared = v_cache[:2].tobytes()
    for request in (1, 2):
        assert pool.admit(request, [*range(16), request, request]) == 16
        assert pool.reserve(request, 2)
    assert step([1, 2], 16, 18) == pytest.approx([8, 8.5, 8, 8.5])
    assert pool.table([1, 2]).tolist() == [[0, 1, 2, 3], [0, 1, 4, 5]]
    assert v_cache[:2].tobytes() == shared


def test_a_hit_is_capped_and_leaves_a_token():
    pool = cached_pool(4)
    serve(pool, range(12))
    assert [pool.lookup(range(n)) for n in (4, 5, 12, 13, 99)] == [0, 4, 8, 12, 12]
    assert [pool.lookup(range(13), limit) for limit in (0, 7, 8)] == [0, 4, 8]
    assert (pool.admit(0, range(13), limit=7), pool.free_blocks) == (4, 3)


def test_colliding_hashes_serve_no_wrong_block():
    pool = cached_pool(32)
    pool._collide_hashes()
    prompts = [[a] * 4 + [b] * 4 + [0] for a in range(3) for b in range(3) if a != b]
    assert [prefill(pool, i, prompt) for i, prompt in enumerate(prompts)] == [0, 4] * 3
    for i, prompt in enumerate(prompts):
        assert pool.admit(10 + i, prompt) == 8
        assert pool.table([10 + i]).tolist() == pool.table([i])[:, :2].tolist()
    assert [pool.lookup([a] * 9) for a in range(4)] == [4, 4, 4, 0]


def test_blocks_are_evicted_least_recently_used_and_last_first():
    pool = cached_pool(6)
    for token in "abc":
        serve(pool, [ord(token)] * 8)
    pool.admit(0, [ord("a")] * 9)
    pool.free(0)
    pool.admit(0, [0])
    assert not pool.reserve(0, 25)
    left = []
    for blocks in range(7):
        assert pool.reserve(0, 4 * blocks)
        left.append("".join(token * (pool.lookup([ord(token)] * 9) // 4) for token in "abc"))
    assert left == ["aabbcc", "aabcc", "aacc", "aac", "aa", "a", ""]


def test_a_twin_replaces_an_evicted_block():
    pool = cached_pool(3)
    for request in (0, 1):
        pool.admit(request, range(4))
        assert pool.reserve(request, 4)
    for request in (0, 1):
        pool.commit(request, range(4))
    pool.free(0)
    assert pool.reserve(1, 8)
    assert pool.lookup(range(9)) == 0
    pool.commit(1, range(4, 8))
    pool.free(1)
    assert pool.lookup(range(9)) == 8


def test_truncating_a_cached_block_takes_it_out_of_the_cache():
    pool = cached_pool(4)
    prefill(pool, 0, range(8))
    assert pool.truncate(0, 6) == 6
    assert pool.lookup(range(9)) == 4
    pool.commit(0, [60, 70])
    assert (pool.lookup(range(9)), pool.lookup([*range(6), 60, 70, 0])) == (4, 8)


def test_a_window_hits_after_its_first_blocks_are_gone():
    pool = cached_pool(3, window=6)
    pool.admit(0, range(40))
    for end in range(4, 41, 4):
        assert pool.reserve(0, 4)
        pool.commit(0, range(end - 4, end))
        pool.release_before(0, max(end - 5, 0))
    pool.free(0)
    assert [pool.lookup(range(41), limit) for limit in (40, 39, 35)] == [40, 36, 0]
    assert pool.lookup([7, *range(1, 41)]) == 0
    assert (pool.admit(1, range(41)), pool.free_blocks) == (40, 1)


def test_snapshots_are_evicted_least_recently_used():
    pool = cached_pool(16, state_slots=4)
    for token in (1, 2, 3, 1, 4):
        serve(pool, [token] * 5, hybrid=True)
    assert [pool.lookup([token] * 5) for token in (1, 2, 3, 4)] == [4, 0, 4, 4]


def test_state_slots_run_out_for_new_requests_only():
    pool = cached_pool(16, state_slots=5, speculate=1)
    prefill(pool, 0, range(14), hybrid=True)
    assert [pool.lookup(range(14), limit) for limit in (4, 8, 12)] == [4, 8, 12]
    prefill(pool, 1, range(100, 114), hybrid=True)
    assert [pool.lookup(range(100, 114), limit) for limit in (8, 12)] == [0, 12]
    assert pool.admit(2, range(100, 114)) == 12
    assert not pool.reserve(2, 2)
    assert (pool.free_state_slots, pool.free_blocks) == (0, 8)
    assert pool.reserve(0, 9)
    assert (pool.state_step([0], [9], [1])[2] >= 0).tolist() == [False] * 7 + [True] * 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.state_step([0, 0], [1, 1]), "requests holds 0 twice"),
        (lambda p: p.state_step([0], [1, 1]), "query_lens has 2 items"),
        (lambda p: p.state_step([0], [1], [0, 0]), "drafts has 2 items"),
        (lambda p: p.state_step([0], [9]), r"query_lens\[0\] is 9, but must be from 0 to 8"),
        (lambda p: p.state_step([0], [4], [3]), r"drafts\[0\] is 3, but must be from 0 to 2"),
        (lambda p: p.state_step([0], [2], [2]), r"drafts\[0\] is 2, but must be from 0 to 1"),
        (lambda p: p.state_step([0, 1], [8, 1]), "request 1 has a step that is not committed"),
        (lambda p: p.state_step([1], [2], [2]), r"drafts\[0\] is 2, but must be from 0 to 1"),
        (lambda p: p.fork(1, 2), "request 1 has a step that is not committed"),
        (lambda p: p.commit(0, [1]), "is 1, but must be from 0 to 0"),
        (lambda p: p.commit(1, [1]), "is 1, but must be from 2 to 3"),
    ],
)
def test_misuse_of_states_changes_nothing(call, message):
    pool = cached_pool(8, state_slots=9, speculate=2)
    for request in (0, 1):
        pool.admit(request, [1])
        assert pool.reserve(request, 8)
    pool.state_step([1], [3], [1])
    with pytest.raises(ValueError, match=message):
        call(pool)
    assert pool.free_state_slots == 3
    assert pool.state_step([0], [2])[2].tolist() == [-1, 0]


class Engine:
    """Drives a pool at random. A cache slot or a state holds the tokens that led to it."""

    def __init__(self, seed, blocks, collide, **options):
        self.rng = random.Random(seed)
        self.layout = octavo.CacheLayout(blocks, 4, kernel_block_size=2)
        self.pool = octavo.BlockPool(self.layout, **options)
        if collide:
            self.pool._collide_hashes()
        self.window = options.get("window", 10**6)
        self.slots, self.speculate = options.get("state_slots", 0), options.get("speculate", 0)
        self.kv, self.states, self.texts, self.history = {}, {}, {}, [()]
        self.running, self.known, self.seen = set(), {()}, Counter()

    def tokens(self, count):
        return tuple(self.rng.choices((0, 1), (5, 1), k=count))

    def admit(self, request, prompt, limit):
        expected = self.pool.lookup(prompt, limit)
        hit = self.pool.admit(request, prompt, limit)
        ends = range(0, len(prompt) if limit is None else min(len(prompt), limit + 1), 4)
        best = max(end for end in ends if prompt[:end] in self.known)
        assert hit == expected <= best
        self.seen.update(hits=hit > 0, misses=hit < best)
        self.texts[request] = prompt[:hit]

    def reserve(self, request, count):
        held = self.pool.table([request]).shape[1] // 2
        blocks = -(-(len(self.texts[request]) + count) // 4) - held
        slots = 1 + self.speculate if self.slots and request not in self.running else 0
        fits = blocks <= self.pool.free_blocks and slots <= self.pool.free_state_slots
        assert self.pool.reserve(request, count) == fits
        self.seen.update(refusals=not fits)
        if fits:
            self.running.add(request)
        return fits

    def fork(self, parent, child):
        text, blocks = self.texts[parent], self.pool.free_blocks
        slots, tail = 1 + self.speculate if self.slots else 0, len(text) % 4
        fits = (tail > 0) <= blocks and slots <= self.pool.free_state_slots
        copies = self.pool.fork(parent, child)
        assert (copies is not None) == fits
        assert self.pool.free_blocks == blocks - (fits and tail > 0)
        self.seen.update(forks=fits)
        if fits:
            pages, states = copies
            assert len(pages) == -(-tail // 2)
            self.kv |= {(to, i): self.kv.get((page, i)) for page, to in pages for i in (0, 1)}
            self.states |= {to: self.states[slot] for slot, to in states}
            self.texts[child] = text
            self.running.add(child)

    def forward(self, new, drafts):
        """Do what the kernels do, and refuse what they refuse."""
        requests = list(new)
        if self.slots:
            lens = [len(new[request]) for request in requests]
            starts, has_state, saves = self.pool.state_step(requests, lens, drafts)
            assert len(set(saves[saves >= 0])) == (saves >= 0).sum()
            for seq, own in enumerate(np.split(saves, np.cumsum(lens)[:-1])):
                assert not set(own) & (set(np.delete(starts, seq)) - {-1})
                if not lens[seq]:
                    assert starts[seq] == -1
                    continue
                state = self.states[starts[seq]] if has_state[seq] else ()
                assert state == self.texts[requests[seq]]
                assert max(*own, starts[seq]) < self.slots
                for i, slot in enumerate(own):
                    self.states[slot] = state + new[requests[seq]][: i + 1]
        for request, row in zip(requests, self.pool.table(requests).tolist(), strict=True):
            for token in new[request]:
                position = len(self.texts[request])
                self.texts[request] += (token,)
                self.kv[row[position // 2], position % 2] = self.texts[request]

    def step(self, requests, given=()):
        """Each request goes on with the `given` tokens, or with random ones, and then drafts."""
        new, drafts, ends = {}, [], {}
        for request in requests:
            certain, guessed = self.rng.choice((1, 1, 3, 9)), self.rng.randint(0, self.speculate)
            certain = len(given) or certain
            if self.reserve(request, certain + self.speculate):
                new[request] = given + self.tokens(certain + guessed - len(given))
                drafts.append(guessed)
                ends[request] = len(self.texts[request]), len(self.texts[request]) + certain
        if not new:
            return
        self.forward(new, drafts)
        more = [self.rng.randint(0, self.speculate - guessed) for guessed in drafts]
        self.forward(dict(zip(new, map(self.tokens, more), strict=True)), more)
        for request, (start, certain) in ends.items():
            if self.rng.random() < 0.03:
                self.truncate(request, start)
                continue
            text = self.texts[request][: self.rng.randint(certain, len(self.texts[request]))]
            self.pool.commit(request, text[start:])
            self.pool.release_before(request, max(len(text) - self.window + 1, 0))
            self.texts[request] = text
            self.known.update(text[:end] for end in range(0, len(text) + 1, 4))
            self.history.append(text)

    def cuts(self, request):
        """The fewest and the most tokens that truncate can be asked to keep."""
        length = len(self.texts[request])
        return max(length - self.window + 1, 0) // 4 * 4, length

    def free(self, request):
        self.pool.free(request)
        del self.texts[request]
        self.running.discard(request)

    def truncate(self, request, n):
        kept = self.pool.truncate(request, n)
        assert kept == n or (kept < n and kept % 4 == 0)
        self.texts[request] = self.texts[request][:kept]

    def check(self):
        table = self.pool.table(list(self.texts))
        for text, row in zip(self.texts.values(), table.tolist(), strict=True):
            for position in range(max(len(text) - self.window + 1, 0), len(text)):
                assert self.kv[row[position // 2], position % 2] == text[: position + 1]
        held = set(table[table != self.layout.pad_block] // 2)
        assert self.pool.free_blocks == self.layout.kv_blocks - len(held)

    def run(self, actions, truncating):
        for _ in range(actions):
            request, action = self.rng.randrange(5), self.rng.random()
            if request not in self.texts and self.texts and action < 0.3:
                self.fork(self.rng.choice(list(self.texts)), request)
            elif request not in self.texts:
                start = self.rng.choice(self.history[-20:])[:24]
                prompt = start + self.tokens(self.rng.randint(1, 6))
                self.admit(request, prompt, self.rng.choice((None, self.rng.randrange(20))))
            elif action < 0.3:
                self.free(request)
            elif action < 0.3 + truncating:
                self.truncate(request, self.rng.randint(*self.cuts(request)))
            else:
                self.step(self.rng.sample(list(self.texts), min(3, len(self.texts))))
            self.check()
        return self.finish()

    def finish(self):
        for request in self.texts:
            self.pool.free(request)
        assert self.pool.free_blocks == self.layout.kv_blocks
        assert self.pool.free_state_slots == self.slots
        return self.seen


KINDS = [
    {},
    {"window": 6},
    {"speculate": 2},
    {"state_slots": 4},
    {"state_slots": 10, "speculate": 2},
    {"state_slots": 30, "speculate": 5, "window": 9},
]


@pytest.mark.parametrize("collide", [False, True])
@pytest.mark.parametrize("options", KINDS, ids=str)
def test_every_request_reads_its_own_tokens_in_a_crowded_pool(options, collide):
    seen = Engine(collide, 12, collide, prefix_cache=True, **options).run(500, truncating=0.15)
    assert min(seen["hits"], seen["misses"], seen["refusals"], seen["forks"]) > 0


@pytest.mark.parametrize("options", KINDS, ids=str)
def test_a_roomy_pool_finds_every_committed_prefix(options):
    options = options | ({"state_slots": 10**6} if "state_slots" in options else {})
    seen = Engine(2, 10**6, False, prefix_cache=True, **options).run(250, truncating=0)
    assert seen["hits"] > 0 == seen["misses"]


@pytest.mark.parametrize("options", KINDS, ids=str)
def test_requests_fork_and_roll_back_without_a_prefix_cache(options):
    seen = Engine(3, 10, False, **options).run(500, truncating=0.15)
    assert min(seen["refusals"], seen["forks"]) > 0 == seen["hits"]


def test_a_fork_keeps_its_parents_salt():
    pool = cached_pool(4)
    pool.admit(0, range(6), salt="tenant")
    assert pool.reserve(0, 6)
    pool.commit(0, range(6))
    assert pool.fork(0, 1) == ([(1, 2)], [])
    pool.free(0)
    pool.commit(1, [6, 7])
    assert [pool.lookup(range(9), salt=salt) for salt in ("tenant", None)] == [8, 0]


SALTS = [None, "", b"", "1", b"1", 1, 2**80, "tenant", "tenant\0", "\ud800"]


@pytest.mark.parametrize("options", [{}, {"window": 3}, {"state_slots": 64}], ids=str)
def test_other_salts_share_no_block_and_no_state(options):
    pool, prompt, hybrid = cached_pool(64, **options), list(range(9)), "state_slots" in options
    pool._collide_hashes()
    for request, salt in enumerate(SALTS):
        assert pool.lookup(prompt, salt=salt) == pool.admit(request, prompt, salt=salt) == 0
        assert pool.reserve(request, 9)
        if hybrid:
            pool.state_step([request], [9])
        pool.commit(request, prompt)
    tables = pool.table(range(len(SALTS)))
    assert len(np.unique(tables)) == tables.size
    for request, salt in enumerate(SALTS):
        pool.free(request)
        assert pool.lookup(prompt, salt=salt) == pool.admit(request, prompt, salt=salt) == 8
    assert (pool.table(range(len(SALTS)))[:, 1] == tables[:, 1]).all()
    assert pool.lookup(prompt, salt=np.int64(1)) == 8


def test_a_salt_whose_blocks_were_evicted_starts_afresh():
    pool = cached_pool(2)
    for salt in [*range(50), 0, None]:
        assert pool.admit(0, range(5), salt=salt) == 0
        assert pool.reserve(0, 5)
        pool.commit(0, range(5))
        assert pool.truncate(0, 0) == 0
        assert pool.reserve(0, 5)
        pool.commit(0, range(5))
        pool.free(0)
        assert [pool.lookup(range(5), salt=x) for x in (salt, "other")] == [4, 0]


def test_a_bad_salt_is_refused(pool):
    with pytest.raises(TypeError, match=r"salt is 1\.5, but must be a string, bytes or an integer"):
        pool.admit(0, [1], salt=1.5)
    with pytest.raises(ValueError, match="the length of salt is"):
        pool.admit(0, [1], salt="x" * 5000)
    assert pool.admit(0, [1]) == 0


def test_a_grown_pool_keeps_what_is_cached():
    pool, prompt = cached_pool(3, state_slots=3), list(range(9))
    serve(pool, prompt, hybrid=True)
    pool._grow(8, 9)
    assert (pool.free_blocks, pool.free_state_slots) == (8, 9)
    assert serve(pool, list(range(100, 120)), hybrid=True) == 0
    assert prefill(pool, 0, prompt, hybrid=True) == 8
    pool.admit(1, [5])
    assert pool.table([0, 1])[1].tolist() == [8] * 3
    with pytest.raises(ValueError, match="kv_blocks is 7, but must be from 8"):
        pool._grow(7, 9)


def test_pools_agree_on_the_longest_hit_that_all_have():
    """Against every pool's own lookup, where windows and states leave gaps in the hits."""
    draw, below_the_least = random.Random(0), 0
    for _ in range(150):
        sizes = [draw.choice([2, 4, 6]) for _ in range(3)]
        options = [{}, {"window": draw.randint(1, 6)}, {"window": draw.randint(1, 9)}]
        pools = [
            octavo.BlockPool(octavo.CacheLayout(draw.randint(4, 20), size), True, **option)
            for size, option in zip(sizes, options, strict=True)
        ]
        prompt, limit = list(range(37)), draw.choice([None, 13, 30])
        for pool, option in zip(pools, options, strict=True):
            pool.admit(0, prompt, salt="a")
            for token in prompt[: draw.randint(20, 37)]:
                if not pool.reserve(0, 1):
                    break
                pool.commit(0, [token])
                pool.release_before(0, max(token + 2 - option.get("window", 99), 0))
        hits = [
            n
            for n in range((limit or 36) + 1)
            if all(pool.lookup(prompt, n, "a") == n for pool in pools)
        ]
        assert octavo.BlockPool.lookup_all(pools, prompt, limit, "a") == max(hits)
        assert octavo.BlockPool.lookup_all(pools, prompt, limit) == 0
        below_the_least += max(hits) < min(pool.lookup(prompt, limit, "a") for pool in pools)
    assert below_the_least > 10
    for nothing in ([], [None]):
        with pytest.raises((TypeError, ValueError), match="pools"):
            octavo.BlockPool.lookup_all(nothing, [1])
