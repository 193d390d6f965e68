"""Nothing that a runner keeps is stale after its model has changed."""

import gc
import random
import weakref
from functools import partial

import pytest
import torch
import torch._inductor

import octavo
from models import check_against_eager, random_prompts, tiny_model
from octavo.runner import Runner
from octavo.runner._fingerprint import Structure, Watch, checksum

[PROMPT] = random_prompts(49)


class Adapted(torch.nn.Module):
    """A linear layer with adapters that attributes choose and scale, as PEFT's do."""

    def __init__(self, base):
        super().__init__()
        self.base, self.active, self.scaling, self.disabled = base, ["a"], {"a": 1, "b": 1}, False
        self.adapters = torch.nn.ModuleDict(
            {name: torch.nn.Linear(base.in_features, base.out_features) for name in "ab"}
        )

    def forward(self, x):
        names = [] if self.disabled else self.active
        return self.base(x) + sum(self.scaling[name] * self.adapters[name](x) for name in names)


def adapted_model():
    model = tiny_model("llama", num_hidden_layers=1)
    attention(model).v_proj = Adapted(attention(model).v_proj)
    return model


def attention(model):
    return model.model.layers[0].self_attn


def weight(model):
    return attention(model).k_proj.weight


def optimizer_step(model, **kind):
    weight(model).grad = torch.ones_like(weight(model)).tril()
    torch.optim.AdamW([weight(model)], lr=0.1, **kind).step()


def load(model, assign):
    state = {name: -tensor for name, tensor in model.state_dict().items() if "k_proj" in name}
    model.load_state_dict(state, strict=False, assign=assign)


def swap(model):
    keys, values = weight(model).data, attention(model).v_proj.base.weight.data
    before = keys.clone()
    keys.copy_(values)
    values.copy_(before)


WRITES = {
    "fused optimizer": partial(optimizer_step, fused=True),
    "foreach optimizer": partial(optimizer_step, foreach=True),
    "data": lambda m: weight(m).data.neg_(),
    "numpy": lambda m: weight(m).detach().numpy().sort(),
    "load_state_dict": partial(load, assign=False),
    "swapped contents": swap,
    "permuted rows": lambda m: weight(m).data.copy_(weight(m).data.roll(1, 0)),
    "one element": lambda m: weight(m).data[0, 1].add_(1),
    "buffer": lambda m: m.model.rotary_emb.inv_freq.data.mul_(2),
}
REBUILDS = {
    "assigned weights": partial(load, assign=True),
    "new data": lambda m: setattr(weight(m), "data", -weight(m).data),
    "new strides": lambda m: setattr(weight(m), "data", weight(m).data.view(64, 48).T),
    "hook": lambda m: attention(m).k_proj.register_forward_hook(lambda _, __, out: -out),
    "pre-hook": lambda m: attention(m).k_proj.register_forward_pre_hook(lambda _, x: -x[0]),
    "module": lambda m: setattr(m.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "attribute": lambda m: setattr(m.model.layers[0].input_layernorm, "variance_epsilon", 1.0),
    "adapter switched": lambda m: setattr(attention(m).v_proj, "active", ["b"]),
    "adapter scaled": lambda m: attention(m).v_proj.scaling.update(a=3),
    "adapter disabled": lambda m: setattr(attention(m).v_proj, "disabled", True),
}
CHANGES = WRITES | REBUILDS


def check_next_call(runner, model, logits, cached=0):
    check_against_eager(model, [PROMPT], runner.generate([PROMPT], 1), logits)
    assert runner.stats["cached_tokens"] == cached


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_drops_the_prefix_cache(change, logits):
    model = adapted_model()
    runner = Runner(model)
    runner.generate([PROMPT], 1)
    CHANGES[change](model)
    check_next_call(runner, model, logits)
    model.train()(torch.tensor([PROMPT])).logits.sum().backward()  # This changes no weight.
    check_next_call(runner, model.eval(), logits, cached=48)


def test_inference_tensors_a_removed_hook_and_the_configuration_are_followed(logits):
    with torch.inference_mode():
        model = tiny_model("mistral", num_hidden_layers=1)
    hook, runner = REBUILDS["hook"](model), Runner(model)
    runner.generate([PROMPT], 1)
    for change in (
        torch.inference_mode()(weight(model).neg_),
        hook.remove,
        partial(setattr, model.config, "sliding_window", 20),
    ):
        change()
        check_next_call(runner, model, logits)


def test_a_new_weight_at_the_old_ones_address_is_another_structure():
    layer = torch.nn.Linear(4, 4)
    memory = layer.weight.detach().numpy()
    layer.weight.data = torch.from_numpy(memory)
    before = Structure(layer)
    assert Structure(layer).matches(before)
    layer.weight.data = torch.from_numpy(memory)
    assert not Structure(layer).matches(before)


def test_a_resized_vocabulary_is_followed(logits):
    model = adapted_model()
    runner = Runner(model)
    model.resize_token_embeddings(99, mean_resizing=False)
    check_against_eager(model, [[98]], runner.generate([[98]], 2), logits)


def test_a_draft_model_is_followed_too():
    model, draft = adapted_model(), adapted_model()
    runner = Runner(model, speculate=3, draft_model=draft)
    runner.generate([PROMPT], 5)
    for each in (model, draft):
        WRITES["data"](each)
    runner.generate([PROMPT], 9)
    assert (runner.stats["cached_tokens"], runner.stats["acceptance_rate"]) == (0, 1)


@pytest.mark.parametrize("change", ["fused optimizer", "data", "hook", "adapter scaled"])
def test_a_running_stream_goes_on_with_the_changed_model(change, logits):
    model = adapted_model()
    runner = Runner(model)
    updates = runner.stream([PROMPT], 4)
    prompt = [*PROMPT, *next(updates).tokens]
    CHANGES[change](model)
    new = [token for update in updates for token in update.tokens]
    assert len(new) == 3
    check_against_eager(model, [prompt], [new], logits)
    check_next_call(runner, model, logits, cached=48)


@pytest.mark.parametrize(("part", "undone"), [(..., "meanwhile"), ((0, 1), "afterwards")])
def test_what_a_stream_cached_under_a_change_that_was_undone_is_not_served(
    part, undone, logits, monkeypatch
):
    """The sample is thinned as for a large model, so that it misses the single element."""
    monkeypatch.setattr("octavo.runner._fingerprint._SAMPLED_WORDS", 1000)
    model = adapted_model()
    runner, negate = Runner(model, max_tokens=16), weight(model).data[part].neg_
    updates = runner.stream([PROMPT], 1 if undone == "afterwards" else 3)
    next(updates)
    negate()
    next(updates)
    if undone == "afterwards":
        list(updates)
    negate()
    list(updates)
    check_against_eager(model, [PROMPT], runner.generate([PROMPT], 1), logits)


def test_a_stream_ends_although_the_model_changes_after_every_update():
    model = adapted_model()
    updates, tokens = Runner(model, max_tokens=16).stream([PROMPT], 2), []
    for _, update in zip(range(9), updates, strict=False):
        tokens += update.tokens
        WRITES["data"](model)
    assert len(tokens) == 2


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_graphs_are_captured_again_only_for_a_new_structure(prefix_cache, fake, logits):
    model = adapted_model()
    runner = Runner(model, prefix_cache, buckets=[64])
    runner.generate([PROMPT], 1)
    for change, graphs in [("data", 1), ("hook", 2), ("adapter scaled", 3)]:
        CHANGES[change](model)
        check_next_call(runner, model, logits)
        assert len(fake.graphs) == graphs


@pytest.mark.slow
def test_the_decoder_is_compiled_again_only_for_a_new_structure(monkeypatch, logits):
    pieces = []
    monkeypatch.setattr(torch._inductor, "compile", lambda piece, _: pieces.append(piece) or piece)
    model = adapted_model()
    runner = Runner(model, buckets=[64], compile=True)
    for name, change in CHANGES.items():
        before = len(pieces)
        change(model)
        check_next_call(runner, model, logits)
        assert (len(pieces) > before) == (name in REBUILDS), name


def test_without_a_prefix_cache_no_checksum_is_taken(monkeypatch, logits):
    monkeypatch.setattr("octavo.runner._resident.checksum", lambda _: pytest.fail("a checksum"))
    model = adapted_model()
    check_next_call(Runner(model, prefix_cache=False), model, logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_the_checksum_sees_every_bit_and_every_position(dtype, as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:
        monkeypatch.setattr("octavo.runner._fingerprint._GPU_CHUNK_WORDS", 8)
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    memory = torch.arange(1, 47).to(dtype)
    module = torch.nn.Module()
    module.register_buffer("aligned", memory[:24].view(4, 6).T)
    module.register_buffer("odd", memory[24:25])
    module.register_buffer("offset", memory[25:])
    structure, rng = Structure(module), random.Random(0)
    seen = [checksum(structure)]
    for byte in memory.view(torch.uint8):
        byte ^= 1 << rng.randrange(8)
        seen.append(checksum(structure))
    for i in range(45):
        memory[[i, i + 1]] = memory[[i + 1, i]]
        seen.append(checksum(structure))
    assert len(set(map(tuple, seen))) == len(seen)
    assert checksum(structure) == seen[-1]


def test_the_checksum_of_a_large_tensor_sees_each_part_and_ignores_the_threads():
    module = torch.nn.Module()
    module.register_buffer("parts", torch.zeros(3, 2**20, dtype=torch.uint8))
    structure = Structure(module)
    seen = [checksum(structure)]
    for part in module.parts:
        for place in (0, -1):
            part[place] = 1
            seen.append(checksum(structure))
            part[place] = 0
    assert len(set(map(tuple, seen))) == len(seen)
    octavo.set_num_threads(1)
    assert checksum(structure) == seen[0]


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_the_watch_of_a_stream_sees_each_change(change, as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    model = adapted_model()
    watch = Watch(model)
    model.train().eval()
    assert not watch.sees_change()
    CHANGES[change](model)
    assert watch.sees_change()


def test_an_idle_runner_keeps_no_replaced_weight_alive():
    model = adapted_model()
    runner, old = Runner(model), weakref.ref(weight(model))
    list(runner.stream([PROMPT], 2))
    attention(model).k_proj = torch.nn.Linear(64, 48)
    gc.collect()
    assert old() is None
