"""Loads a model and its tokenizer, and makes its runner."""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedModel,
)

from octavo._errors import first_line
from octavo.runner import Runner
from octavo.runner._support import DTYPES, check_config

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FALLBACK_MODEL = "openai-community/gpt2"


def load(
    name: str | None, dtype: str | None, device: torch.device | str = "cpu"
) -> tuple[PreTrainedModel, Any]:
    """Without a `dtype`, the CPU takes the checkpoint's own, and a GPU bfloat16."""
    on_cpu = torch.device(device).type == "cpu"
    model, tokenizer = _load_or_default(name, dtype or ("auto" if on_cpu else "bfloat16"))
    if model.dtype not in DTYPES:
        model.float()
    try:
        return model.to(device), tokenizer
    except torch.OutOfMemoryError as error:
        raise OSError(f"model {model.name_or_path!r} does not fit in {device}'s memory") from error


def make_runner(model: PreTrainedModel, **settings: Any) -> Runner:
    try:
        return Runner(model, **settings)
    except TypeError as error:  # The device does not support one of the dtypes.
        raise ValueError(error) from error


def _load_or_default(name: str | None, dtype: str) -> tuple[PreTrainedModel, Any]:
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    if name is not None:
        return _load(name, dtype)
    try:
        return _load(_DEFAULT_MODEL, dtype)
    except OSError:
        print(
            f"{_DEFAULT_MODEL} is not available; trying {_FALLBACK_MODEL}. "
            "Offline, pass --model FOLDER.",
            file=sys.stderr,
        )
        return _load(_FALLBACK_MODEL, dtype)


def _load(name: str, dtype: str) -> tuple[PreTrainedModel, Any]:
    # For a damaged or absent file, each parser and the network client raise their own types.
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        what = "the folder has no usable config.json"
        if not Path(name).is_dir():
            what = "it is not a folder, and could not be fetched from the Hugging Face hub"
        raise OSError(f"cannot load model {name!r}: {what} ({first_line(error)})") from error
    check_config(config)
    has_own_class = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING  # MiniMax-M3 with images has none.
    auto = AutoModelForCausalLM if has_own_class else AutoModelForImageTextToText
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        loaded: Any = auto.from_pretrained(
            name, config=config, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:
        raise OSError(f"cannot load model {name!r}: {first_line(error)}") from error
    model, loading = loaded
    if loading["missing_keys"]:
        raise OSError(
            f"cannot load model {name!r}: it has no weight {min(loading['missing_keys'])}"
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise OSError(f"cannot load model {name!r}: it has no tokenizer files")
    return model, tokenizer
