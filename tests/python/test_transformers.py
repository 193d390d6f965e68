"""``attn_implementation="octavo"``, against transformers' eager attention."""

import math
import random
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from transformers import (
    AttentionInterface,
    AutoConfig,
    AutoModel,
    AutoModelForSeq2SeqLM,
    DataCollatorWithFlattening,
    DynamicCache,
    StaticCache,
    masking_utils,
)

import octavo
from models import VOCAB, random_prompts, tiny_model
from octavo._integrations import _mask

octavo.register_transformers()
attention = AttentionInterface()["octavo"]

SLOW = pytest.mark.slow
LLAMA4 = {"attention_chunk_size": 12, "no_rope_layers": [1, 0], "intermediate_size_mlp": 32}
FAMILIES = [
    pytest.param("gemma2", {}, id="windows and softcap"),
    pytest.param("gpt_oss", {}, id="sinks"),
    pytest.param("deepseek_v3", {}, id="unequal heads, off the grid"),
    pytest.param("deepseek_v3", {"v_head_dim": 16}, id="unequal heads", marks=SLOW),
    pytest.param("llama4_text", LLAMA4 | {"num_local_experts": 2}, id="chunks", marks=SLOW),
    *(pytest.param(x, {}, id=x, marks=SLOW) for x in ("llama", "gpt2", "mistral", "qwen3_next")),
]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def padded(side):
    """Rows of 20, 13 and 3 tokens."""
    ids = torch.randint(VOCAB, (3, 20), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(20) < torch.tensor([[20], [13], [3]])).long()
    return {"input_ids": ids, "attention_mask": mask.flip(1) if side == "left" else mask}


def check_against_eager(model, call):
    results = []
    for name in ("eager", "octavo"):
        model.set_attn_implementation(name)
        assert model.config._attn_implementation == name
        results.append(call())
    assert_close(results[1], results[0], rtol=0, atol=2e-5 * float(results[0].abs().max()))


def generated(model, inputs, **options):
    options |= {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    return torch.stack(model.generate(**inputs, max_new_tokens=4, **options).logits)


@pytest.mark.parametrize(("family", "changes"), FAMILIES)
def test_forward(family, changes):
    model = tiny_model(family, **changes)
    for side in ("left", "right"):
        inputs = padded(side)
        live = inputs["attention_mask"].bool()
        check_against_eager(model, lambda: model(**inputs).logits[live])  # noqa: B023


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("family", "changes"), FAMILIES)
def test_generate(family, changes, side, cache):
    model, inputs = tiny_model(family, **changes), padded(side)
    # Past right padding that is longer than its window, a row sees nothing, and eager averages all.
    inputs = {name: x[:2] if side == "right" else x for name, x in inputs.items()}
    check_against_eager(model, lambda: generated(model, inputs, cache_implementation=cache))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generating_fills_the_window_and_passes_it(cache):
    model, inputs = tiny_model("gemma2"), padded("left")
    inputs = {name: x[:, 2 - model.config.sliding_window :] for name, x in inputs.items()}
    inputs["attention_mask"][0, 2] = 0
    check_against_eager(model, lambda: generated(model, inputs, cache_implementation=cache))


@SLOW
@pytest.mark.parametrize("options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 3}])
def test_other_ways_to_generate(options):
    model, inputs = tiny_model("llama"), {"input_ids": torch.tensor([[5, 6, 7] * 4])}
    check_against_eager(model, lambda: generated(model, inputs, **options))


@SLOW
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_an_encoder_and_decoder_generate(cache):
    sizes = {"vocab_size": VOCAB, "d_model": 128, "encoder_layers": 1, "decoder_layers": 1}
    torch.manual_seed(0)
    model = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model("bart", **sizes)).eval()
    options = {"cache_implementation": cache, "min_new_tokens": 4}
    check_against_eager(model, lambda: generated(model, padded("right"), **options))


def test_a_prompt_in_pieces():
    model, inputs = tiny_model("gemma2"), padded("left")

    def last_piece():
        cache = DynamicCache(config=model.config)
        for begin, end in ((0, 5), (5, 17), (17, 20)):
            ids, mask = inputs["input_ids"][:, begin:end], inputs["attention_mask"][:, :end]
            logits = model(ids, mask, None, cache).logits
        return logits

    check_against_eager(model, last_piece)


def test_packed_sequences():
    model, ids = tiny_model("gemma2"), padded("left")["input_ids"]
    positions = torch.cat([torch.arange(n) for n in (14, 1, 5)])[None]
    check_against_eager(model, lambda: model(ids, position_ids=positions, use_cache=False).logits)


PACKINGS = {
    "cu_seq_lens": ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
    "seq_idx": ("seq_idx",),
    "position_ids": (),
}


def collated(prompts):
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    return collate([{"input_ids": prompt} for prompt in prompts])


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize(
    ("family", "lengths"),
    [("llama", (5, 4)), ("gemma2", (14, 1, 11)), pytest.param("gpt2", (5, 4), marks=SLOW)],
)
def test_each_packed_sequence_has_its_logits_alone(family, lengths, packing):
    model, prompts = tiny_model(family), random_prompts(*lengths)
    alone = torch.cat([model(torch.tensor([prompt])).logits for prompt in prompts], 1)
    model.set_attn_implementation("octavo")
    batch = collated(prompts)
    inputs = {name: batch[name] for name in ("input_ids", "position_ids", *PACKINGS[packing])}
    ones = {"attention_mask": torch.ones_like(batch["input_ids"])}
    static = {"past_key_values": StaticCache(model.config, max_cache_len=40)}
    for options in ({}, ones, {"use_cache": False}, ones | {"use_cache": False}, static):
        logits = model(**inputs, **options).logits
        assert_close(logits, alone, rtol=0, atol=2e-5 * float(alone.abs().max()))


def test_packed_sequences_that_would_shift_the_chunks_are_refused():
    config = SimpleNamespace(attention_chunk_size=4)
    rule = masking_utils.chunked_causal_mask_function(4, torch.zeros(1, dtype=torch.long))
    options = {"mask_function": rule, "local_size": 4, "allow_is_causal_skip": True}
    mask = _mask.make_mask(1, 8, 8, config=config, **options)
    see = masking_utils.sdpa_mask(1, 8, 8, **options)[:, 0]
    check_mask(_mask.make_mask(1, 8, 8, **options), see)
    check_mask(mask, see, position_ids=torch.arange(8)[None] % 4)
    with pytest.raises(ValueError, match="more than attention_chunk_size, 4"):
        check_mask(mask, see, position_ids=torch.arange(8)[None] % 5)


@SLOW
def test_image_tokens_see_each_other():
    model, inputs = tiny_model("gemma3"), padded("right")
    live, kinds = inputs["attention_mask"].bool(), torch.zeros(3, 20, dtype=torch.long)
    kinds[0, 2:15] = kinds[1, 4:8] = 1
    check_against_eager(model, lambda: model(**inputs, token_type_ids=kinds).logits[live])
    assert not model(**inputs, token_type_ids=kinds).logits.allclose(model(**inputs).logits)


@SLOW
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("bert", {}),
        ("modernbert", {"local_attention": 6, "pad_token_id": 0}),
        ("bart", {"encoder_layers": 1, "decoder_layers": 1, "decoder_attention_heads": 4}),
    ],
)
def test_encoders(family, changes):
    sizes = {"vocab_size": VOCAB, "hidden_size": 32, "num_attention_heads": 4}
    config = AutoConfig.for_model(family, num_hidden_layers=2, **sizes, **changes)
    torch.manual_seed(0)
    model, inputs = AutoModel.from_config(config).eval(), padded("right")
    live = inputs["attention_mask"].bool()
    check_against_eager(model, lambda: model(**inputs).last_hidden_state[live])


@SLOW
def test_under_torch_compile():
    model, inputs = tiny_model("llama", num_hidden_layers=1), padded("left")
    model.set_attn_implementation("octavo")
    assert_close(torch.compile(model, backend="eager")(**inputs).logits, model(**inputs).logits)


def check_mask(mask, see, dtype=torch.float32, **keywords):
    """Keys that no query sees hold NaN."""
    batch, queries, keys = see.shape
    torch.manual_seed(0)
    q, (k, v) = (
        torch.randn(batch, 4, queries, 8).to(dtype),
        torch.randn(2, batch, 2, keys, 8).to(dtype),
    )
    scores = (q.double() @ k.double().repeat_interleave(2, 1).mT) * 8**-0.5
    weights = scores.masked_fill(~see[:, None], -math.inf).softmax(3).nan_to_num()
    expected = (weights @ v.double().repeat_interleave(2, 1)).transpose(1, 2)
    k, v = (x.masked_fill(~see.any(1)[:, None, :, None], math.nan) for x in (k, v))
    # In 16 bits, the weights and the result are each rounded once, and values are below 4.
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-5)
    out = attention(None, q, k, v, mask, **keywords)[0]
    assert_close(out.double(), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fill", [-1e4, -5e4])
def test_a_mask_may_hide_keys_with_minus_10000(dtype, fill):
    see = torch.ones(2, 5, 5, dtype=torch.bool).tril()
    check_mask((~see[:, None] * fill).to(dtype), see)


@pytest.mark.parametrize("seed", range(10))
def test_any_mask_of_stretches(seed, monkeypatch):
    monkeypatch.setattr(_mask, "_PIECE_BYTES", 300)
    rng = random.Random(seed)
    for _ in range(15):
        see, holes = torch.zeros(2, 30, 12, dtype=torch.bool), rng.choice([0, 0.2])
        for row in see:
            live = [key for key in range(12) if rng.random() >= holes]
            begin = end = 0
            for query, seen in enumerate(row):
                if query == 0 or rng.random() < 0.2:
                    left, right = rng.choices([0, 1], k=2)
                if rng.random() < 0.1:
                    begin, end = sorted(rng.choices(range(8), k=2))
                begin, end = begin + left, end + right
                seen[live[begin:end]] = True
        check_mask(see[:, None] if seed % 2 else see[:, None].float().log(), see)


BLOCKS = masking_utils.blockwise_overlay(
    torch.tensor([-1] * 10 + [0] * 25 + [-1] * 165).expand(3, -1)
)
WINDOW = masking_utils.sliding_window_causal_mask_function(16)
RULES = {
    "causal": masking_utils.causal_mask_function,
    "full": masking_utils.bidirectional_mask_function,
    "window": WINDOW,
    "window on both sides": masking_utils.sliding_window_bidirectional_mask_function(16),
    "another window": masking_utils.sliding_window_causal_mask_function(17),
    "an image wider than the window": masking_utils.or_masks(WINDOW, BLOCKS),
}
# What transformers passes with a sliding window that has no other rule laid over it.
PLAIN_WINDOWS = {
    "window": {"allow_is_causal_skip": True, "config": SimpleNamespace()},
    "window on both sides": {"allow_is_bidirectional_skip": True, "config": SimpleNamespace()},
}


@pytest.mark.any_device
@pytest.mark.parametrize("hole", [0, 4])
@pytest.mark.parametrize("name", RULES)
def test_a_rule_takes_few_sequences(name, hole):
    """One for each query would be right too, but as slow as decode."""
    padding = torch.ones(3, 200, dtype=torch.bool)
    padding[0, 50 : 50 + hole] = padding[1, :7] = padding[2, 120:] = False
    options = {"mask_function": RULES[name], "attention_mask": padding, "local_size": 16}
    mask = _mask.make_mask(3, 200, 200, **options, **PLAIN_WINDOWS.get(name, {}))
    check_mask(mask, masking_utils.sdpa_mask(3, 200, 200, **options)[:, 0], torch.float16)
    assert len(mask._sequences.rows) <= 3 * 8 + 4 * hole


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_the_usual_rules_are_not_scanned(cache, monkeypatch):
    monkeypatch.setattr(_mask, "scan", lambda _: pytest.fail("the mask was scanned"))
    model = tiny_model("gemma2")
    model.set_attn_implementation("octavo")
    generated(model, padded("left"), cache_implementation=cache)
    masking_utils.create_bidirectional_sliding_window_mask(model.config, X[0], None)


@pytest.mark.parametrize("kind", [StaticCache, DynamicCache])
@pytest.mark.parametrize(("cached", "queries"), [(0, 14), (3, 1), (13, 1), (5, 9)])
@pytest.mark.parametrize(
    "overlay",
    [
        {},
        {"block_sequence_ids": torch.tensor([[-1] * 2 + [0] * 12])},
        {"and_mask_function": lambda batch, head, query, key: key > query - 2},
    ],
    ids=["plain", "an image", "a model's own rule"],
)
def test_a_sliding_window_is_told_from_other_rules(kind, cached, queries, overlay):
    masks = []
    for name in ("eager", "octavo"):
        config = AutoConfig.for_model("mistral", sliding_window=9, num_hidden_layers=1)
        config._attn_implementation = name
        cache = kind(config=config, **({"max_cache_len": 20} if kind is StaticCache else {}))
        if cached:
            cache.update(*torch.zeros(2, 1, 1, cached, 8), 0)
        inputs = torch.zeros(1, queries, 8), torch.ones(1, cached + queries), cache
        masks.append(masking_utils.create_sliding_window_causal_mask(config, *inputs, **overlay))
    check_mask(masks[1], masks[0][:, 0] == 0)


def offsets(labels):
    lengths = [n for row in labels for n in row.unique_consecutive(return_counts=True)[1].tolist()]
    return torch.tensor([0, *lengths]).cumsum(0)


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("name", RULES)
def test_packing_narrows_any_rule_and_any_padding(name, packing):
    torch.manual_seed(0)
    starts = torch.rand(3, 60) < 0.06
    starts[:, 0], starts[0, 20:24], starts[1, 1:9], starts[2, 50:] = True, False, False, False
    labels, index = starts.cumsum(1), torch.arange(60)
    padding = torch.ones(3, 60, dtype=torch.bool)
    padding[0, 21:23] = padding[1, :7] = padding[2, 50:] = False
    positions = index - (index * starts).cummax(1).values
    positions[1] -= 7 * (labels[1] == 1)
    keywords = {
        "cu_seq_lens": dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), offsets(labels)),
        "seq_idx": {"seq_idx": labels},
        "position_ids": {"position_ids": (positions * padding) + 2},
    }
    options = {"mask_function": RULES[name], "attention_mask": padding, "local_size": 16}
    mask = _mask.make_mask(3, 60, 60, **options, **PLAIN_WINDOWS.get(name, {}))
    see = masking_utils.sdpa_mask(3, 60, 60, **options)[:, 0]
    check_mask(mask, see & (labels[:, None] == labels[..., None]), **keywords[packing])
    check_mask(mask, see)


def ends(queries, keys):
    return {"cu_seq_lens_q": torch.tensor(queries), "cu_seq_lens_k": torch.tensor(keys)}


def rows_of(*texts):
    return torch.tensor([[[mark == "x" for mark in text] for text in texts]])


CAUSAL = rows_of("x..", "xx.", "xxx")
FULL = {"mask_function": RULES["full"]}


@pytest.mark.parametrize(
    ("mask", "keywords", "see"),
    [
        pytest.param(None, ends([0, 2, 3], [0, 2, 3]), ["xx.", "xx.", "..x"], id="no mask"),
        pytest.param(None, ends([0, 1, 2], [0, 1, 2]), ["xxx"] * 3, id="another tower's offsets"),
        pytest.param(CAUSAL[None], ends([0, 1, 3], [0, 1, 3]), ["x..", ".x.", ".xx"], id="4D"),
        pytest.param(
            CAUSAL[None],
            {"position_ids": torch.tensor([[0, 1, 0]])},
            ["x..", "xx.", "xxx"],
            id="4D stands",
        ),
        pytest.param(
            (3, 3, {}), ends([0, 1, 2], [0, 1, 2]), ["x..", ".x.", "..x"], id="padded at the end"
        ),
        pytest.param(
            (3, 3, {}),
            {"position_ids": torch.tensor([[0, 7, 7]])},
            ["x..", "xx.", "xxx"],
            id="positions that never restart",
        ),
        pytest.param(
            (3, 5, FULL), ends([0, 1, 3], [0, 3, 5]), ["xxx..", "...xx", "...xx"], id="cross"
        ),
        pytest.param(
            (2, 4, {"q_offset": 5, "kv_offset": 3}),
            ends([0, 0, 1, 2], [0, 4, 6, 7]),
            [".xx.", "...x"],
            id="over a sliding cache",
        ),
        pytest.param((1, 4, {"q_offset": 3}), ends([0, 3], [0, 3]), ["xxxx"], id="one sequence"),
    ],
)
def test_packing_at_its_edges(mask, keywords, see):
    if isinstance(mask, tuple):
        mask = _mask.make_mask(1, *mask[:2], **mask[2])
    check_mask(mask, rows_of(*see), **keywords)


@pytest.mark.parametrize(
    ("cached", "keywords", "message"),
    [
        (0, ends([0, 2, 4], [0, 2, 4]), "cu_seq_lens_q ends with 4, but .* queries, 3"),
        (0, ends([0, 2, 3], [0, 1, 3]), r"cu_seq_lens_k\[0:2\] is \[0, 1\]"),
        (0, ends([0, 2, 3], [0, 3]), r"cu_seq_lens_k has shape \[2\]"),
        (0, ends([1, 2, 3], [1, 2, 3]), "must start with 0"),
        (0, {"cu_seq_lens_k": torch.tensor([0, 1, 3])}, "needs cu_seq_lens_q"),
        (0, {"seq_idx": torch.zeros(1, 4)}, r"seq_idx has shape \[1, 4\]"),
        (2, ends([0, 2, 3], [0, 2, 3]), r"cu_seq_lens_k\[0:2\] is \[0, 2\]"),
        (2, {"seq_idx": torch.tensor([[0, 0, 1]])}, "seq_idx starts a new sequence at token 2"),
        (2, {"position_ids": torch.tensor([[2, 0, 1]])}, "position_ids starts a new sequence"),
    ],
)
def test_packing_that_does_not_fit_is_refused(cached, keywords, message):
    keys = torch.zeros(1, 2, cached + 3, 8)
    with pytest.raises(ValueError, match=message):
        attention(None, X, keys, keys, _mask.make_mask(1, 3, cached + 3, cached), **keywords)


@pytest.mark.parametrize(("causal", "queries"), [(True, 5), (False, 5), (False, 3), (True, 1)])
def test_a_layer_without_a_mask(causal, queries):
    q, (k, v) = torch.randn(2, 2, queries, 8), torch.randn(2, 2, 2, 5, 8)
    arguments = (SimpleNamespace(is_causal=causal), q, k, v, None)
    assert_close(attention(*arguments)[0], AttentionInterface()["sdpa"](*arguments)[0])


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_static_cache_is_read_in_place(side, monkeypatch):
    model, seen, run = tiny_model("llama"), set(), octavo._core._DenseStep.attend

    def record(step, q, k, v, *options):
        seen.update((k.data_ptr(), v.data_ptr()))
        return run(step, q, k, v, *options)

    monkeypatch.setattr(octavo._core._DenseStep, "attend", record)
    model.set_attn_implementation("octavo")
    options = {"cache_implementation": "static", "return_dict_in_generate": True}
    cache = model.generate(**padded(side), max_new_tokens=3, **options).past_key_values
    assert seen == {x.data_ptr() for layer in cache.layers for x in (layer.keys, layer.values)}


@pytest.mark.parametrize("sizes", [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_an_empty_batch_or_no_keys(sizes):
    batch, queries, keys = sizes
    q, (k, v) = torch.randn(batch, 2, queries, 8), torch.randn(2, batch, 2, keys, 8)
    made = [
        _mask.make_mask(*sizes, mask_function=rule, attention_mask=padding)
        for rule in RULES.values()
        for padding in (None, torch.ones(batch, keys, dtype=torch.bool))
    ]
    for mask in (None, torch.ones(batch, 1, queries, keys, dtype=torch.bool), *made):
        assert attention(None, q, k, v, mask)[0].equal(torch.zeros(batch, queries, 2, 8))


@pytest.mark.parametrize("hole", [0, 1])
def test_layers_of_several_kinds_share_a_mask(hole):
    padding = torch.tensor([[1, 1 - hole, 1, 1, 1], [0, 1, 1, 1, 1]]).bool()
    shared = _mask.make_mask(2, 3, 5, 2, attention_mask=padding)
    usual = {"heads": 4, "kv_heads": 2, "v_dim": 8, "dtype": torch.float32, "softcap": None}
    changes = {"heads": 2, "kv_heads": 1, "v_dim": 16, "dtype": torch.float16, "softcap": 0.5}
    for layer in (usual, *(usual | {name: x} for name, x in changes.items()), usual):
        heads, kv_heads, v_dim, dtype, softcap = layer.values()
        shapes = (2, heads, 3, 8), (2, kv_heads, 5, 8), (2, kv_heads, 5, v_dim)
        tensors = [torch.randn(shape, dtype=dtype) for shape in shapes]
        own = _mask.make_mask(2, 3, 5, 2, attention_mask=padding)
        results = [attention(None, *tensors, mask, softcap=softcap)[0] for mask in (shared, own)]
        assert torch.equal(*results)


def test_autocast_settles_mixed_dtypes():
    q, k, v = torch.randn(3, 1, 2, 4, 8)
    with torch.autocast("cpu"):
        out = attention(None, q, k, v.bfloat16(), None)[0]
    assert out.equal(attention(None, q.bfloat16(), k.bfloat16(), v.bfloat16(), None)[0])


X = torch.zeros(1, 2, 3, 8)
STRIPED = torch.tensor([[1, 0, 1], [1, 1, 1], [1, 1, 1]]).bool()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dropout": 0.1}, "dropout is 0.1"),
        ({"output_attentions": True}, "output_attentions is True"),
        ({"position_bias": X}, "position_bias is given"),
        ({"indices": X}, "indices is given"),
        ({"block_table": X}, "block_table is given"),
        ({"read_index": [X]}, "a paged cache needs the name"),
        ({"sliding_window": (2, 9)}, "attention_mask is None"),
        ({"attention_mask": STRIPED[None, None]}, "hides from query 0 of batch row 0"),
        ({"attention_mask": torch.full((1, 1, 3, 3), -2.0)}, "holds -2.0"),
        ({"attention_mask": torch.full((1, 1, 3, 3), -9000.0)}, "holds -9000.0"),
        ({"attention_mask": torch.stack([STRIPED, ~STRIPED])[None]}, "differs between heads"),
        ({"attention_mask": STRIPED[:1]}, r"attention_mask has shape \[1, 3\]"),
        ({"attention_mask": STRIPED.long()[None, None]}, "is torch.int64"),
        ({"attention_mask": STRIPED[None, None, :2]}, r"has shape \[1, 1, 2, 3\]"),
        ({"attention_mask": _mask.make_mask(1, 3, 2)}, r"has shape \[1, 1, 3, 2\]"),
        ({"query": X[..., :5]}, r"key has shape \[1, 2, 3, 8\]"),
        ({"value": X.expand(2, -1, -1, -1)}, r"value has shape \[2, 2, 3, 8\]"),
        (
            {"key": X.repeat(1, 1, 2, 1), "attention_mask": STRIPED[None, None, :1]},
            r"value has shape \[1, 2, 3, 8\], but must be \[1, kv_heads=2, keys=6",
        ),
        ({"sliding_window": 2}, "attention_mask is None"),
        ({"query": X[:, :, :2], "is_causal": True}, "attention_mask is None"),
    ],
)
def test_refusals(changes, message):
    arguments = {"query": X, "key": X, "value": X, "attention_mask": None} | changes
    with pytest.raises(TypeError if "int64" in message else ValueError, match=message):
        attention(None, **arguments)


@pytest.mark.parametrize("shape", [(2, 20), (4, 20), (3, 20, 20), (20,)])
def test_a_padding_mask_needs_a_row_for_each_sequence(shape):
    with pytest.raises(ValueError, match=r"attention_mask has shape .* must be \[3, keys\]"):
        _mask.make_mask(3, 20, 20, attention_mask=torch.ones(shape, dtype=torch.bool))


def test_gradients_are_refused():
    model = tiny_model("llama")
    model.set_attn_implementation("octavo")
    with torch.enable_grad(), pytest.raises(ValueError, match="requires grad"):
        model(**padded("left"))


@pytest.mark.parametrize(
    "name", ["query", "key", "value", "attention_mask", "s_aux", "scaling", "softcap"]
)
def test_no_argument_loses_a_derivative(name):
    arguments = {"query": X, "key": X, "value": X, "attention_mask": torch.zeros(1, 1, 3, 3)}
    arguments |= {"s_aux": torch.ones(2), "scaling": torch.tensor(1.0), "softcap": torch.ones(())}
    learned = arguments[name].clone().requires_grad_()
    assert attention(None, **arguments | {name: learned})[0].equal(X.transpose(1, 2))
    with torch.enable_grad(), pytest.raises(ValueError, match=f"{name} requires grad"):
        attention(None, **arguments | {name: learned})
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(learned, learned.clone())
        with pytest.raises(ValueError, match=f"{name} .* tangent"):
            attention(None, **arguments | {name: dual})


@pytest.mark.parametrize(
    "use", [lambda m: X + m, lambda m: m[:, 0], lambda m: m.dtype, lambda m: ~m]
)
def test_a_model_cannot_compute_with_the_mask(use):
    with pytest.raises((TypeError, ValueError, AttributeError), match="Mask"):
        use(_mask.make_mask(1, 3, 8))
