"""Promise 2 in the runner: a request's logits have the same bits however it is run."""

from functools import partial, wraps

import pytest
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama import modeling_llama

import octavo
from models import KINDS, check_against_eager, odd_model, random_prompts, rollout, tiny_model
from octavo.runner import Runner, _invariant

PROMPT, *OTHERS = random_prompts(41, 19, 3, 26)
SAMPLING = {"temperature": 0.9, "top_p": 0.95}
QUICK = ("llama", "deepseek_v32", "qwen3_next")


@pytest.fixture
def threads():
    """Sets the count of both libraries."""
    before = torch.get_num_threads()
    yield lambda count: (torch.set_num_threads(count), octavo.set_num_threads(count))
    torch.set_num_threads(before)


def with_ties(model_type, dtype):
    """Two experts tie in every row."""
    model = odd_model(model_type)
    for name, module in model.named_modules():
        if name.endswith((".gate", ".router")):
            for weight in module.parameters():
                weight.data[1] = weight.data[0]
    return model.to(dtype)


def ways_that_differ(model, prompt, others, new, logits, threads, kv_dtype=None):
    """Run `prompt` alone and in other ways. Name those that change a bit of its logits."""
    make = partial(Runner, model, kv_dtype=kv_dtype)
    threads(1)
    [sample], [logprobs] = rollout(make(False), [prompt], new, seed=[7], **SAMPLING)
    expected, differing = logits(0, prompt, sample), []

    def run(way, runner, batch=(), stat=None):
        prompts = [*batch, prompt]
        seeds = [*range(len(batch)), 7]
        samples, drawn = rollout(runner, prompts, new, seed=seeds, stop_tokens=(), **SAMPLING)
        assert stat is None or runner.stats[stat] > 0, way
        same = (samples[-1], drawn[-1]) == (sample, logprobs)
        if not same or not torch.equal(logits(len(batch), prompt, sample), expected):
            differing.append(way)

    threads(3)
    runner = make(layout=octavo.CacheLayout(64, 8, 4))
    run("batch, threads and fork", runner, [*others, prompt])
    run("cache hit", runner, stat="cached_tokens")
    if runner.score([others[0], prompt + sample])[1][len(prompt) - 1 :] != logprobs:
        differing.append("score")
    threads(2)
    run("chunks and buckets", make(buckets=[2, 7]), others[1:2], "padded_tokens")
    run("drafts", make(speculate=3, draft_model=model), stat="drafted")
    # Both prompts fit at first, but not with their new tokens.
    tight = octavo.CacheLayout(len(others[0]) + len(prompt) + 2, 1)
    run("preemption", make(False, layout=tight), others[:1], preempts(model))
    return differing


def preempts(model):
    """Layers that all have a window give pages back as fast as they take them."""
    return None if model.config.model_type == "mistral" else "preemptions"


@pytest.mark.parametrize(
    ("model_type", "dtype"),
    [
        *((name, torch.bfloat16) for name in QUICK),
        # Rounding to 16 bits hides most differences, so float32 is the sharper test.
        *(pytest.param(name, torch.float32, marks=pytest.mark.slow) for name in KINDS),
    ],
    ids=str,
)
def test_logits_have_the_same_bits_however_a_request_is_run(
    model_type, dtype, logits, threads, caplog
):
    model = with_ties(model_type, dtype)
    assert ways_that_differ(model, PROMPT, OTHERS, 4, logits, threads) == []
    assert "not promised" not in caplog.text


@pytest.mark.parametrize(
    ("model_type", "dtype", "kv_dtype"),
    [
        ("qwen3", torch.float16, "nvfp4"),
        ("llama", torch.bfloat16, "k8v4"),
        ("gemma2", torch.float32, "bfloat16"),
        ("deepseek_v3", torch.bfloat16, "fp8"),
    ],
    ids=str,
)
def test_a_narrow_cache_keeps_the_bits(model_type, dtype, kv_dtype, logits, threads):
    sizes = {"head_dim": 32} if kv_dtype in ("nvfp4", "k8v4") else {}
    model = tiny_model(model_type, **sizes).to(dtype)
    assert ways_that_differ(model, PROMPT, OTHERS, 4, logits, threads, kv_dtype) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [
        ("gpt2", {"hidden_size": 1024, "n_inner": 333, "dtype": "float16"}),
        ("gpt_oss", {"hidden_size": 2880, "num_local_experts": 32, "intermediate_size": 21}),
        ("qwen3_moe", {"hidden_size": 2052, "num_experts": 128, "moe_intermediate_size": 5}),
        ("deepseek_v3", {"hidden_size": 1028, "kv_lora_rank": 512, "n_routed_experts": 64}),
        ("deepseek_v4", {"hidden_size": 1028, "head_dim": 512, "index_head_dim": 128}),
        ("bamba", {"hidden_size": 1024, "mamba_n_groups": 1}),
    ],
)
def test_real_widths_keep_the_bits(model_type, sizes, logits, threads):
    """At these, torch picks other kernels and shares a step among its threads."""
    model = tiny_model(model_type, initializer_range=0.03, **sizes)
    assert ways_that_differ(model, PROMPT, OTHERS, 4, logits, threads) == []


@pytest.mark.slow
def test_a_pretrained_model(pretrained, logits, threads):
    model = AutoModelForCausalLM.from_pretrained(pretrained, dtype="bfloat16")
    texts = ["The sea is wide, and the sea is deep. " * 3, "def fibonacci(n):", "Hi", "1, 2, 3,"]
    prompt, *others = map(AutoTokenizer.from_pretrained(pretrained).encode, texts)
    assert ways_that_differ(model, prompt, others, 6, logits, threads) == []


@pytest.mark.parametrize(
    ("model_type", "function"),
    [("gpt2", torch.addmm), ("qwen3_moe", functional.linear), ("qwen3_moe", functional.silu)],
)
def test_with_one_of_torchs_own_operations_the_bits_differ(
    model_type, function, logits, threads, monkeypatch
):
    """This shows that the comparison can fail. The stand-in errs as a scalar tail does."""

    def with_a_tail(*args, **kwargs):
        result = function(*args, **kwargs)
        tail = result.view(-1)[result.numel() // 16 * 16 :]
        tail.copy_(tail.nextafter(tail * 2))
        return result

    monkeypatch.setitem(_invariant._FUNCTIONS, function, with_a_tail)
    model = with_ties(model_type, torch.float32)
    assert "score" in ways_that_differ(model, PROMPT, OTHERS, 4, logits, threads)


KEPT_FROM_TORCH = {
    "cos": lambda x: (x * 3000).float().cos(),
    "sin": lambda x: (x * 3000).float().sin(),
    "tanh": torch.tanh,
    "rsqrt": lambda x: (x.float().pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt(),
    "sum": lambda x: x / x.sum(-1, keepdim=True),
    "power": lambda x: x.float().abs().pow(-0.5),
    "sqrt": lambda x: x.abs().sqrt(),
    "sum of 4 streams": lambda x: torch.stack([x, x * 0.3, x * x, -x], 1).sum(1),
    "mean of 7 streams": lambda x: torch.stack([x * x + i * x for i in range(7)], 1).mean(1),
    "arithmetic": lambda x: (x * 1.702 + x / 30).clamp(-2, 2) * x + 1,
    "layer_norm": lambda x: functional.layer_norm(x, x.shape[1:]),
    "softmax": lambda x: x.softmax(-1),
    "wide softmax": lambda x: x.softmax(-1, dtype=torch.float32),
    "topk with ties": lambda x: x.round().topk(min(8, x.shape[1]))[1],
    "unsorted topk with ties": lambda x: x.round().topk(2, sorted=False)[1],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", KEPT_FROM_TORCH)
def test_what_is_left_to_torch_ignores_other_rows_and_threads(name, dtype, threads):
    """The batches are large enough for torch to share them out, at offsets that suit no vector."""
    operation, generator = KEPT_FROM_TORCH[name], torch.Generator().manual_seed(0)
    for rows, width in [(14001, 3), (4999, 10), (1201, 37), (37, 2881), (5, 18433)]:
        x = torch.randn(rows, width, generator=generator).to(dtype)
        threads(3)
        together = operation(x)
        threads(1)
        for row in range(0, rows, rows // 40 + 1):
            assert torch.equal(operation(x[row : row + 1]), together[row : row + 1]), (width, row)


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Weight(torch.nn.Parameter):
    pass


def mlp(model):
    return model.model.layers[0].mlp


def strided(linear):
    linear.weight.data = linear.weight.data.repeat_interleave(2, 1)[:, ::2]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda m: mlp(m).register_forward_hook(lambda *a: -a[2]), "0.mlp has a hook"),
        (lambda m: m.register_forward_pre_hook(lambda *_: None), "the model has a hook"),
        (lambda m: setattr(mlp(m), "up_proj", Doubled(64, 96)), "up_proj is a Doubled, which"),
        (lambda m: setattr(mlp(m), "act_fn", torch.nn.Mish()), "act_fn is a Mish, which"),
        (lambda m: setattr(m.model.norm, "forward", torch.tanh), "norm has a forward of its own"),
        (
            lambda m: setattr(m.lm_head, "weight", Weight(m.lm_head.weight.data)),
            "lm_head's weight is a Weight",
        ),
        (lambda m: strided(mlp(m).up_proj), "torch computes a call of linear"),
    ],
)
def test_what_stands_in_the_way_runs_as_it_is_and_is_named_once(change, reason, logits, caplog):
    model = tiny_model("llama", num_hidden_layers=1)
    runner = Runner(model)
    change(model)
    runner.score([PROMPT])
    check_against_eager(model, [PROMPT], runner.generate([PROMPT], 3), logits)
    [message] = caplog.messages
    assert message.startswith("equal bits are not promised for LlamaForCausalLM: ")
    assert reason in message


@pytest.mark.parametrize(
    ("owner", "name", "reason"),
    [
        (modeling_llama.LlamaMLP, "forward", "LlamaMLP.forward is patched"),
        (modeling_llama.LlamaRMSNorm, "forward", "LlamaRMSNorm.forward is patched"),
        (modeling_llama, "rotate_half", "rotate_half is patched"),
    ],
)
def test_patched_code_runs_and_is_named(owner, name, reason, logits, caplog, monkeypatch):
    model, stock = tiny_model("llama", num_hidden_layers=1), getattr(owner, name)
    monkeypatch.setattr(owner, name, wraps(stock)(lambda *args: stock(*args) / 2))
    check_against_eager(model, [PROMPT], Runner(model).generate([PROMPT], 3), logits)
    [message] = caplog.messages
    assert message.endswith(reason)


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
@pytest.mark.parametrize(
    ("model_type", "size"),
    [("deepseek_v3", "n_shared_experts"), ("qwen3_next", "shared_expert_intermediate_size")],
)
def test_the_shared_expert_may_be_empty(model_type, size, logits, caplog):
    model = tiny_model(model_type, **{size: 0})
    check_against_eager(model, [PROMPT], Runner(model).generate([PROMPT], 2), logits)
    assert "not promised" not in caplog.text


def test_a_norms_kind_follows_from_its_class(logits):
    """Gemma's norms call their epsilon `eps`, but a tool may give that name to any norm."""
    model = tiny_model("qwen3_moe", num_hidden_layers=1)
    model.model.norm.eps = model.model.norm.variance_epsilon
    check_against_eager(model, [PROMPT], Runner(model).generate([PROMPT], 2), logits)


def test_a_hook_for_all_modules_stands_in_the_way(caplog):
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        Runner(tiny_model("llama", num_hidden_layers=1)).generate([PROMPT], 1)
    assert "a hook is registered for all modules" in caplog.text


def test_transformers_own_hooks_and_those_of_a_draft_model_stand_in_no_way(caplog):
    model, draft = (tiny_model("llama", num_hidden_layers=1) for _ in range(2))
    model(torch.tensor([PROMPT]), output_hidden_states=True)
    model.enable_input_require_grads()  # As activation checkpointing does in training.
    draft.register_forward_hook(lambda *_: None)
    Runner(model, speculate=1, draft_model=draft).generate([PROMPT], 3)
    assert caplog.messages == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("model_type", ["qwen2", "gpt2", "qwen3_moe"])
def test_weights_may_start_at_odd_addresses(model_type, dtype, caplog):
    """So they do when they are mapped from an older safetensors file, such as GPT-2's."""
    model = with_ties(model_type, dtype)
    expected = Runner(model).score([PROMPT, PROMPT[-2:]])
    for weight in model.parameters():
        moved = torch.frombuffer(bytearray(1 + weight.nbytes), dtype=dtype, offset=1)
        weight.data = moved.view(weight.shape).copy_(weight.data)
    assert Runner(model).score([PROMPT, PROMPT[-2:]]) == expected
    assert len(list(Runner(model).stream([PROMPT], 2))) == 2
    assert caplog.messages == []


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gpt_oss", "deepseek_v3"])
def test_no_weight_is_copied(model_type):
    """The large matrices have 2**16 bytes or more. The scratch is allocated by the first call."""
    sizes = {"hidden_size": 512, "vocab_size": 512, "intermediate_size": 512, "kv_lora_rank": 512}
    model = tiny_model(model_type, **sizes, moe_intermediate_size=512).bfloat16()
    runner = Runner(model, layout=octavo.CacheLayout(1, 16))
    runner.generate([[1]], 2)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        runner.generate([[1]], 2)
    assert 0 < max(event.cpu_memory_usage for event in profile.function_events) < 2**15
