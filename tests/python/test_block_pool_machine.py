"""A state machine over BlockPool, so that a failure shrinks to the few calls that show it."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from draws import seeds
from test_block_pool import KINDS, Engine

has_requests = precondition(lambda self: self.engine.texts)
tokens = st.lists(st.integers(0, 1), min_size=1, max_size=9).map(tuple)


class Pool(RuleBasedStateMachine):
    """The engine holds the model: each slot and state stands for the tokens that led to it."""

    @initialize(
        options=st.sampled_from(KINDS),
        blocks=st.integers(1, 16),
        collide=st.booleans(),
        prefix_cache=st.sampled_from([True, True, False]),
        seed=st.integers(0, 99),
    )
    def start(self, options, blocks, collide, prefix_cache, seed):
        self.engine = Engine(seed, blocks, collide, prefix_cache=prefix_cache, **options)
        self.count = 0

    def some_request(self, data):
        return data.draw(st.sampled_from(list(self.engine.texts)))

    @rule(prompt=tokens, limit=st.none() | st.integers(0, 20))
    def admit(self, prompt, limit=None):
        """And compute the rest of the prompt, if there is room."""
        self.count += 1
        self.engine.admit(self.count, prompt, limit)
        self.engine.step([self.count], prompt[len(self.engine.texts[self.count]) :])

    @has_requests
    @rule(data=st.data(), ending=tokens)
    def extend(self, data, ending):
        self.admit(self.engine.texts[self.some_request(data)] + ending)

    @has_requests
    @rule(data=st.data())
    def fork(self, data):
        self.count += 1
        self.engine.fork(self.some_request(data), self.count)

    @rule(data=st.data(), ending=tokens)
    def come_back(self, data, ending):
        self.admit(data.draw(st.sampled_from(self.engine.history)) + ending)

    @has_requests
    @rule(data=st.data())
    def step(self, data):
        requests = st.sampled_from(list(self.engine.texts))
        self.engine.step(data.draw(st.lists(requests, min_size=1, max_size=3, unique=True)))

    @has_requests
    @rule(data=st.data())
    def truncate(self, data):
        request = self.some_request(data)
        self.engine.truncate(request, data.draw(st.integers(*self.engine.cuts(request))))

    @has_requests
    @rule(data=st.data())
    def free(self, data):
        self.engine.free(self.some_request(data))

    @rule(share=st.sampled_from([0.3, 1]))
    def evict(self, share):
        """A stranger takes free blocks, cached or not, and overwrites them."""
        self.admit((2,) * max(int(share * 4 * self.engine.pool.free_blocks) - 4, 1))
        self.engine.check()
        self.engine.free(self.count)

    @invariant()
    def each_request_reads_its_own_tokens_and_no_block_is_lost(self):
        self.engine.check()

    def teardown(self):
        if hasattr(self, "engine"):
            self.engine.finish()


TestPool = Pool.TestCase
TestPool.settings = settings(max_examples=len(seeds(10)), stateful_step_count=40)
