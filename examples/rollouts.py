"""Draws 8 samples for each prompt, as RL does, and scores them again: the difference is exactly 0.

python examples/rollouts.py [MODEL]
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

from octavo.runner import Runner

SAMPLES = 8
name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
runner = Runner(AutoModelForCausalLM.from_pretrained(name))

# Equal prompts are prefilled once, and their samples decode over the same pages.
texts = ["The best thing about the sea is", "def fibonacci(n):"]
prompts = [tokenizer.encode(text) for text in texts for _ in range(SAMPLES)]
samples = [[] for _ in prompts]
logprobs = [[] for _ in prompts]
seeds = list(range(len(prompts)))
for update in runner.stream(prompts, 16, temperature=1.0, seed=seeds, logprobs=True):
    samples[update.index] += update.tokens
    logprobs[update.index] += update.logprobs

# The samples were decoded a token at a time, and are now prefilled whole.
scores = runner.score([prompt + sample for prompt, sample in zip(prompts, samples, strict=True)])

difference = 0.0
for sample, drawn, scored in zip(samples, logprobs, scores, strict=True):
    print(f"{sum(drawn):8.3f}  {tokenizer.decode(sample)!r}")
    pairs = zip(drawn, scored[-len(sample) :], strict=True)
    difference = max(difference, *(abs(a - b) for a, b in pairs))
print(f"largest difference of log-probs: {difference}")
assert difference == 0
