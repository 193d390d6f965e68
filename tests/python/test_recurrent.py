"""The three recurrent layers against float64, with NaN in all padding and guards round arrays."""

import itertools
import math

import numpy as np
import pytest
import torch

import devices
import octavo
from support import Memory, Step, raw, unbacked

pytestmark = pytest.mark.any_device

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
WILD = 2_147_480_000


class Layer:
    """A kind of layer at fixed sizes. `per_token` and `fixed` give the shapes of its inputs."""

    fixed = ()

    def __init__(self, *sizes, dtype=torch.float32, **options):
        self.sizes, self.dtype, self.options = sizes, dtype, options
        self.describe(*sizes)

    @property
    def spec(self):
        return self.Spec(*self.sizes, self.dtype, **self.options)

    def __repr__(self):
        return repr(self.spec)

    def draw(self, shapes, lead, seed):
        random = torch.Generator().manual_seed(seed)
        values = {}
        for name, shape in dict(shapes).items():
            x = torch.randn(*lead, *shape, generator=random)
            if name in ("g", "A"):
                x = -x.square()
            elif name in ("beta", "dt"):
                x = x.sigmoid()
            elif name in ("q", "k", "B", "C"):
                x = x / x.norm(dim=-1, keepdim=True).clamp(min=1)
            values[name] = x if name in ("g", "A", "state", "bias") else x.to(self.dtype)
        return values


class Delta(Layer):
    Spec, function = octavo.GatedDeltaSpec, "gated_delta_rule"

    def describe(self, k_heads, v_heads, k_dim, v_dim):
        keys, gate = (k_heads, k_dim), (v_heads,)
        self.out, self.state = (v_heads, v_dim), (v_heads, k_dim, v_dim)
        self.per_token = {"q": keys, "k": keys, "v": self.out, "g": gate, "beta": gate}

    def step(self, state, q, k, v, g, beta):
        if self.spec.normalize_qk:
            q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        q, k = (x.repeat_interleave(len(v) // len(x), 0)[..., None] for x in (q, k))
        state = state * g.exp().view(len(v), -1, 1)
        state = state + k * (beta[:, None] * (v - (state * k).sum(1)))[:, None]
        return state, (state * q).sum(1) * self.spec.k_dim**-0.5


class Kda(Delta):
    """With a decay for each key channel."""

    def describe(self, k_heads, v_heads, k_dim, v_dim):
        super().describe(k_heads, v_heads, k_dim, v_dim)
        self.per_token["g"] = (v_heads, k_dim)

    def __repr__(self):
        return f"KDA of {self.spec!r}"


class Mamba(Layer):
    Spec, function = octavo.Mamba2Spec, "mamba2_scan"

    def describe(self, heads, groups, head_dim, state_dim):
        keys = (groups, state_dim)
        self.out, self.state = (heads, head_dim), (heads, head_dim, state_dim)
        self.per_token = {"x": self.out, "dt": (heads,), "B": keys, "C": keys}
        self.fixed = {"A": (heads,), "D": (heads,)}

    def step(self, state, x, dt, **rest):
        b, c = (rest[n].repeat_interleave(len(x) // self.spec.groups, 0)[:, None] for n in "BC")
        state = state * (dt * rest["A"]).exp()[:, None, None] + (dt[:, None] * x)[..., None] * b
        return state, (state * c).sum(-1) + rest["D"][:, None] * x


class Conv(Layer):
    Spec, function = octavo.Conv1dSpec, "causal_conv1d"

    def describe(self, channels, width):
        self.out, self.state = (channels,), (width - 1, channels)
        self.per_token = {"x": self.out}
        self.fixed = {"weight": (channels, width), "bias": (channels,)}

    def step(self, state, x, weight, bias):
        window = torch.cat([state, x[None]])
        y = bias + (window * weight.T).sum(0)
        return window[1:], y * y.sigmoid() if self.spec.activation else y


class Case:
    """Sequences given as (query_len, slot). A sequence's tokens follow from its slot and a slot's
    state from its number. Every other row and slot is NaN. Inputs are strided slices.
    """

    def __init__(self, layer, seqs, *, slots=8, padding=2, out_dtype=None, memory=None, **batch):
        self.layer, self.seqs, self.memory = layer, seqs, memory or Memory()
        lens = [query_len for query_len, _ in seqs]
        self.batch = {"query_lens": lens, "state_slots": [slot for _, slot in seqs], **batch}
        self.starts = [0, *itertools.accumulate(lens)]
        rows = self.starts[-1] + padding
        self.limits = {"num_slots": slots, "max_tokens": rows, "max_seqs": len(seqs)}
        self.state = self.memory.array(slots, *layer.state)
        self.out = self.memory.array(rows, *layer.out, dtype=out_dtype or layer.dtype)
        self.fixed = layer.draw(layer.fixed, (), 0)
        self.inputs = {
            name: self.memory.array(rows, *x.shape[1:-1], x.shape[-1] + 3, dtype=x.dtype)[..., 1:-2]
            for name, x in layer.draw(layer.per_token, (0,), 0).items()
        }
        for seq, (query_len, slot) in self.live():
            for name, x in layer.draw(layer.per_token, (query_len,), slot).items():
                self.inputs[name][self.rows(seq)] = x
            if self.has_state(seq):
                self.state[slot] = layer.draw({"state": layer.state}, (), 99 + slot)["state"]

    def live(self):
        seqs = enumerate(self.seqs[: self.batch.get("num_seqs")])
        return [(seq, (n, slot)) for seq, (n, slot) in seqs if n > 0 and slot >= 0]

    def has_state(self, seq):
        return self.batch.get("has_state", [True] * len(self.seqs))[seq]

    def rows(self, seq):
        return slice(self.starts[seq], self.starts[seq + 1])

    def arrays(self, rows=slice(None)):
        inputs = {name: x[rows] for name, x in self.inputs.items()}
        return inputs | self.fixed | {"state": self.state, "out": self.out[rows]}

    def call(self, rows=slice(None), **changes):
        function = getattr(octavo, self.layer.function)
        return function(**self.arrays(rows) | self.batch | self.layer.options | changes)

    def bind(self, **limits):
        self.plan = octavo.Plan(self.layer.spec, **self.limits | limits)
        self.scratch = self.memory.array(self.plan.scratch_bytes, dtype=torch.uint8)
        return self.plan.bind(self.scratch, octavo.Batch(**self.batch))

    def run(self, **limits):
        self.bind(**limits).run(**self.arrays())
        self.memory.check_guards()
        return self

    def bits(self, seq):
        return raw(self.out[self.rows(seq)]), raw(self.state[self.seqs[seq][1]])

    def plain(self, dtype):
        """The outputs, and the state of each slot that is written, one token at a time."""
        out, saved = torch.zeros(self.out.shape, dtype=dtype), {}
        for seq, (query_len, slot) in self.live():
            state = self.state[slot].to(dtype)
            state = state if self.has_state(seq) else torch.zeros_like(state)
            saves = self.batch.get("save_slots")
            saves = saves[self.rows(seq)] if saves else [-1] * (query_len - 1) + [slot]
            for t, save in enumerate(saves, self.starts[seq]):
                inputs = {name: x[t] for name, x in self.inputs.items()} | self.fixed
                state, out[t] = self.layer.step(
                    state, **{n: x.to(dtype) for n, x in inputs.items()}
                )
                saved[save] = state
        return out, {slot: state for slot, state in saved.items() if slot >= 0}

    def check(self, run=run):
        """Run, with at most 3 times the error of plain float32 code, and no other slot changed."""
        (out, saved), (rough_out, rough) = self.plain(torch.float64), self.plain(torch.float32)
        before = self.state.clone()
        run(self)
        results = [(self.state[slot], state, rough[slot]) for slot, state in saved.items()]
        for got, exact, plain in [(self.out, out, rough_out), *results]:
            if exact.numel():
                tolerance = 3 * float((plain.to(got.dtype) - exact).abs().max()) + 1e-6
                torch.testing.assert_close(got.double(), exact, rtol=0, atol=tolerance)
        padding = torch.ones(len(out), dtype=torch.bool)
        for seq, _ in self.live():
            padding[self.rows(seq)] = False
        assert not any(raw(self.out[padding]))
        untouched = [slot for slot in range(len(before)) if slot not in saved]
        assert raw(self.state[untouched]) == raw(before[untouched])
        return self


def layers(dtype=torch.float32):
    """Each kind at sizes that fill whole vectors, and at ragged ones."""
    return [
        Delta(2, 4, 32, 96, dtype=dtype, normalize_qk=True),
        Delta(1, 3, 13, 21, dtype=dtype),
        Mamba(4, 2, 32, 48, dtype=dtype),
        Mamba(3, 1, 13, 21, dtype=dtype),
        Conv(1100, 4, dtype=dtype, activation="silu"),
        Conv(13, 2, dtype=dtype),
    ]


KDA = [Kda(1, 2, 32, 64, dtype=torch.bfloat16, normalize_qk=True), Kda(2, 2, 13, 21)]


each_layer = pytest.mark.parametrize("layer", layers() + KDA, ids=repr)
each_layer_and_dtype = pytest.mark.parametrize(
    "layer", [x for dtype in DTYPES for x in layers(dtype)] + KDA, ids=repr
)
MIXED = [(1, 5), (70, 0), (0, WILD), (2, -1), (4, 3), (33, 6)]


def test_queries_and_keys_near_zero_are_normalized_with_the_epsilon():
    case = Case(Delta(1, 2, 16, 16, normalize_qk=True), [(3, 0)])
    case.inputs["q"] *= 1e-3
    case.inputs["k"] *= 1e-3
    case.check()


@each_layer_and_dtype
def test_a_mixed_batch_matches_the_reference(layer):
    case = Case(layer, MIXED, has_state=[True, True, True, True, False, True]).check()
    wide = Case(layer, MIXED, has_state=case.batch["has_state"], out_dtype=torch.float32)
    assert wide.call().data_ptr() == wide.out.data_ptr()
    assert raw(wide.out.to(layer.dtype)) == raw(case.out)
    assert raw(wide.state) == raw(case.state)


@pytest.mark.parametrize(
    "layer",
    [
        Delta(1, 2, 128, 128),
        Delta(1, 1, 256, 20, dtype=torch.bfloat16, normalize_qk=True),
        Kda(1, 1, 128, 128),
        Kda(1, 1, 250, 20, dtype=torch.float16, normalize_qk=True),
        Mamba(2, 1, 64, 128),
        Mamba(1, 1, 5, 256, dtype=torch.float16),
        Conv(5, 16),
        *([] if devices.current else [Delta(1, 1, 1024, 1), Conv(5, 64)]),
    ],
    ids=repr,
)
def test_model_sizes_and_limits(layer):
    Case(layer, [(1, 1), (51, 0)], slots=3).check()


@each_layer_and_dtype
@pytest.mark.parametrize("query_len", [1, 5])
def test_a_padding_sequence_touches_no_slot(layer, query_len):
    padded = Case(layer, [(query_len, 1), (query_len, -1)], slots=4).check()
    assert padded.bits(0) == Case(layer, [(query_len, 1)], padding=0).run().bits(0)


@each_layer_and_dtype
def test_stale_rows_past_num_seqs_are_padding(layer):
    seqs = [(1, 0), (1, 1), (1, 2), (1, 0)]
    stale = Case(layer, seqs, num_seqs=2).check()
    fresh = Case(layer, seqs[:2]).run()
    assert [stale.bits(0), stale.bits(1)] == [fresh.bits(0), fresh.bits(1)]


@each_layer
def test_bits_depend_on_neither_batch_nor_threads_nor_limits(layer):
    alone = Case(layer, [(37, 2)]).run(max_threads=1).bits(0)
    for threads in (2, 3, 7):
        octavo.set_num_threads(threads)
        case = Case(layer, [*MIXED[:threads], (37, 2), (9, 7)])
        next(iter(case.inputs.values()))[0] = math.nan
        assert case.run(max_tokens=1000, max_seqs=50).bits(len(case.seqs) - 2) == alone


@pytest.mark.parametrize(
    "layer",
    [Delta(3, 15, 8, 32, normalize_qk=True), Kda(3, 15, 5, 3), Mamba(15, 3, 4, 16)],
    ids=repr,
)
def test_bits_do_not_depend_on_how_threads_bundle_the_heads(layer):
    # Bundles of 15, 8, 4 and 1 heads: some cross a group of 5, and some leave a short one.
    bits = []
    for threads in (1, 2, 4, 15):
        octavo.set_num_threads(threads)
        case = Case(layer, [(51, 0), (1, 1)], slots=2)
        case = case.run() if bits else case.check()
        bits.append([case.bits(0), case.bits(1)])
    assert bits[1:] == bits[:-1]


@each_layer
def test_bits_depend_on_neither_chunks_nor_saves(layer):
    whole = Case(layer, [(70, 0)]).run()
    saves = [{0: 1, 46: 0, 47: 2, 69: 3}.get(t, -1) for t in range(70)]
    saving = Case(layer, [(70, 0)], save_slots=saves).check()
    assert (raw(saving.out), raw(saving.state[3])) == (raw(whole.out), raw(whole.state[0]))
    chunked = Case(layer, [(70, 0)])
    for start, end in itertools.pairwise([0, 1, 47, 48, 70]):
        chunked.call(slice(start, end), query_lens=[end - start])
        assert raw(chunked.state[0]) == raw(saving.state[saves[end - 1]])
    assert chunked.bits(0) == whole.bits(0)


@each_layer_and_dtype
@pytest.mark.parametrize("kept", [1, 2, 3, 4])
def test_rejected_drafts_leave_no_trace(layer, kept):
    verified, plain = Case(layer, [(5, 0)]), Case(layer, [(5, 0)])
    verified.call(slice(4), query_lens=[4], save_slots=[0, 1, 2, 3])
    verified.call(slice(4, 5), query_lens=[1], state_slots=[kept - 1])
    for t in [*range(kept), 4]:
        plain.call(slice(t, t + 1), query_lens=[1])
    assert raw(verified.out[4]) == raw(plain.out[4])
    assert raw(verified.state[kept - 1]) == raw(plain.state[0])


@each_layer
def test_sequences_may_share_a_slot_that_nobody_writes(layer):
    Case(layer, [(2, 0), (3, 0), (1, 0)], save_slots=[-1, 1, 2, -1, -7, -1]).check()


@pytest.mark.parametrize("layer", layers()[:4] + KDA[1:], ids=repr)
@pytest.mark.parametrize("log_decay", [-0.5, -30, -100, -1e30, -math.inf])
def test_strong_decay_gives_no_nan(layer, log_decay):
    case = Case(layer, [(40, 0)])
    (case.fixed["A"] if case.fixed else case.inputs["g"]).fill_(log_decay)
    case.check()


@pytest.mark.parametrize("dtype", DTYPES)
def test_channels_may_forget_keep_or_grow_side_by_side(dtype):
    case = Case(Kda(1, 2, 20, 16, dtype=dtype), [(9, 0)])
    g = case.inputs["g"] = case.inputs["g"].to(dtype)
    g[:9, :, :3] = torch.tensor([-math.inf, 0, 0.25])
    case.check()


@pytest.mark.parametrize("log_decay", [89, 120, 1e30, math.inf, math.nan])
def test_a_channel_decay_that_is_not_finite_spoils_only_its_head(log_decay):
    clean, case = (Case(KDA[1], [(2, 0)]) for _ in range(2))
    case.inputs["g"][1, 0, 5] = log_decay
    assert not case.run().out[1, 0].isfinite().any()
    assert (raw(case.out[0]), raw(case.out[1, 1])) == (
        raw(clean.run().out[0]),
        raw(clean.out[1, 1]),
    )


@pytest.mark.cpu_only
@pytest.mark.skipif(octavo.cpu_isa().startswith(("neon", "portable")), reason="only x86 flushes")
def test_a_fading_state_reaches_zero_instead_of_staying_subnormal():
    case = Case(Delta(1, 1, 16, 32), [(400, 0)])
    case.inputs["g"].fill_(-0.3)
    case.inputs["beta"].zero_()
    assert not case.run().state[0].any()
    assert torch.tensor(1e-38) * 0.25 > 0


def test_silu_holds_over_the_whole_range():
    x = torch.cat([torch.linspace(-100, 100, 2001), torch.tensor([-3e38, 3e38, 1e-20])])[None]
    state = torch.empty(1, 0, x.shape[1])
    out = octavo.causal_conv1d(x, torch.ones_like(x).T, state, [1], [0], activation="silu")
    exact = torch.nn.functional.silu(x.double())
    # A few roundings, and one of the exponent, which e^x magnifies by |x|.
    bound = ((4 + x.clamp(max=0).abs()) * 2**-23).clamp(max=2e-6)
    assert ((out - exact).abs() <= bound * exact.abs() + 1e-25).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transposed", [False, True])
def test_conv_state_may_be_narrow_or_transposed(dtype, transposed):
    plain, case = (Case(Conv(600, 4, dtype=dtype), [(2, 1), (5, 0)], slots=2) for _ in range(2))
    plain.state[:] = case.state = case.state.to(dtype)
    if transposed:
        case.state = case.state.mT.contiguous().mT
    assert raw(case.run().out) == raw(plain.run().out)
    assert raw(case.state.float()) == raw(plain.state)


@pytest.mark.parametrize("layer", layers()[:4], ids=repr)
def test_a_state_may_be_a_strided_view(layer):
    plain, case = Case(layer, MIXED).run(), Case(layer, MIXED)
    pool = case.memory.array(8, 2, *layer.state[:-1], layer.state[-1] + 1)
    case.state = pool[:, 1, ..., 1:].copy_(case.state)
    assert (raw(case.run().out), raw(case.state)) == (raw(plain.out), raw(plain.state))
    assert pool[:, 0].isnan().all()
    assert pool[..., 0].isnan().all()


@each_layer
@pytest.mark.cpu_only
def test_a_slot_past_32_bits_of_offset(layer):
    plain, case = Case(layer, [(3, 0)]).run(), Case(layer, [(3, 0)])
    slot = 2**31 // math.prod(layer.state) + 1
    pool = unbacked(slot + 1, *layer.state)
    pool[slot] = case.state[0]
    assert (raw(case.call(state=pool, state_slots=[slot])), raw(pool[slot])) == (
        raw(plain.out),
        raw(plain.state[0]),
    )


@pytest.mark.parametrize("layer", layers(torch.bfloat16)[::2] + KDA[:1], ids=repr)
def test_bits_do_not_depend_on_alignment(layer):
    sliced, case = Case(layer, [(1, 1), (19, 0)]).run(), Case(layer, [(1, 1), (19, 0)])
    case.inputs = {name: x.contiguous() for name, x in case.inputs.items()}
    assert (raw(case.run().out), raw(case.state)) == (raw(sliced.out), raw(sliced.state))


@pytest.mark.cpu_only
@pytest.mark.parametrize("layer", layers(torch.bfloat16)[::2], ids=repr)
def test_numpy_arrays_pass_bfloat16_as_bits(layer):
    expected, case = Case(layer, MIXED).run(), Case(layer, MIXED)
    arrays = {
        name: (x.view(torch.uint16) if x.dtype == torch.bfloat16 else x).numpy()
        for name, x in case.arrays().items()
    }
    out = case.call(**arrays | {"out": None}, dtype="bfloat16")
    assert out.dtype == np.uint16
    assert (out.tobytes(), raw(case.state)) == (raw(expected.out), raw(expected.state))


def test_optional_arguments_default_to_what_changes_nothing():
    def out(layer, **changes):
        return Case(layer, [(3, 0)]).call(**changes)

    delta, _, mamba, _, conv, _ = layers()
    assert out(delta, scale=2 * 32**-0.5).equal(2 * out(delta))
    assert out(mamba, D=None).equal(out(mamba, D=torch.zeros(4)))
    assert out(conv, bias=None).equal(out(conv, bias=torch.zeros(1100)))
    assert out(delta, has_state=False).equal(out(delta, has_state=torch.tensor([False])))


def test_one_batch_serves_attention_and_a_recurrent_layer():
    step, case = Step([(1, 20), (4, 9)]), Case(layers()[0], [(1, 2), (4, 0)])
    batch = step.batch(state_slots=[2, 0], parents=[-1, -1, 0, 1, 2])
    plans = step.plan(), octavo.Plan(case.layer.spec, **case.limits)
    bindings = [p.bind(torch.empty(p.scratch_bytes, dtype=torch.uint8), batch) for p in plans]
    step.run(bindings[0]).check()
    assert raw(bindings[1].run(**case.arrays())) == raw(Case(case.layer, case.seqs).run().out)


def test_specs_print_as_the_calls_that_make_them():
    assert [repr(layer.spec) for layer in layers(torch.float16)[::2]] == [
        "GatedDeltaSpec(k_heads=2, v_heads=4, k_dim=32, v_dim=96, dtype='float16', "
        "normalize_qk=True)",
        "Mamba2Spec(heads=4, groups=2, head_dim=32, state_dim=48, dtype='float16')",
        "Conv1dSpec(channels=1100, width=4, dtype='float16', activation='silu')",
    ]


def test_a_subnormal_input_counts_alike_in_prefill_and_decode():
    x, weight = torch.tensor([[1e-39], [0]]), torch.tensor([[1e30, 1]])
    whole = octavo.causal_conv1d(x, weight, torch.zeros(1, 1, 1), [2], [0])
    state = torch.zeros(1, 1, 1)
    steps = [octavo.causal_conv1d(row, weight, state, [1], [0]) for row in x.split(1)]
    assert torch.equal(torch.cat(steps), whole)


def test_every_finite_half_passes_unchanged():
    """Its subnormals are normal in float32, so they are not among those that x86 flushes."""
    x = torch.arange(0x7C00, dtype=torch.int16).view(torch.float16).view(31, 1024)
    weight, state = torch.ones(1024, 1, dtype=x.dtype), torch.empty(1, 0, 1024)
    for out in (torch.empty_like(x), torch.empty(x.shape)):
        octavo.causal_conv1d(x, weight, state, [31], [0], out=out)
        assert raw(out) == raw(x.to(out.dtype))
