"""OpenVINO's paged attention, as a model of that one operation. It appends, and then attends."""

import itertools
import mmap
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import openvino as ov
from openvino import opset13
from openvino.op import _PagedAttentionExtension

from problems import HEAD_DIM, HEADS, POOL_BYTES, SCALE, Array, Problem

VERSION = ov.__version__.partition("-")[0]

_PAGE_SIZE = 32  # The only size that its CPU plugin has.
_K_CACHE, _V_CACHE = 3, 4  # Among the model's inputs.

Call = Callable[[], Any]


def _model(problem: Problem, dtype: Any) -> Any:
    def none(kind: Any) -> Any:
        return opset13.constant(np.empty(0, kind))

    def zero() -> Any:
        return opset13.constant(np.int32(0))

    widths = (HEADS, problem.kv_heads, problem.kv_heads)
    rows = [opset13.parameter([-1, heads * HEAD_DIM], dtype) for heads in widths]
    # The plugin finds the caches by these names, and sets their type and shape.
    caches = [
        opset13.parameter([-1] * 4, ov.Type.dynamic, name=f"{x}_cache.0") for x in ("key", "value")
    ]
    # Each sequence's cached keys and first query; the pages; each sequence's first page.
    step = [opset13.parameter([-1], ov.Type.i32) for _ in range(4)]
    longest = opset13.parameter([], ov.Type.i32)
    integers, floats = partial(none, np.int32), partial(none, np.float32)
    arguments = [
        *(*rows, *caches, *step, opset13.constant(np.float32(SCALE))),
        *(zero(), floats(), longest),  # No window and no ALiBi.
        *(integers(), integers(), integers(), floats()),  # No scores, and no rotation of the cache.
        *(floats(), zero(), zero(), floats()),  # No XAttention and no sinks.
        *(zero(), integers(), integers(), integers()),  # No eviction.
        *(integers(), none(np.uint8), integers()),  # No token types, and no mask among queries.
    ]
    node = _PagedAttentionExtension([argument.output(0) for argument in arguments])
    for x in "kv":
        node.get_rt_info()[f"num_{x}_heads"] = problem.kv_heads
        node.get_rt_info()[f"{x}_head_size"] = HEAD_DIM
    return ov.Model([node.output(0)], [*rows, *caches, *step, longest])


def _tensor(values: Array, dtype: Any) -> Any:
    rows = values.reshape(-1, values.shape[-2] * HEAD_DIM)
    tensor = ov.Tensor(dtype, rows.shape)
    if dtype == ov.Type.bf16:
        tensor.data.view(np.uint16)[:] = rows.view(np.uint32) >> 16
    else:
        tensor.data[:] = rows
    return tensor


def _floats(tensor: Any) -> Array:
    if tensor.element_type == ov.Type.bf16:
        return np.array(tensor.data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.array(tensor.data)


def _pages(port: Any, count: int) -> tuple[Array, list[Any]]:
    """Half of the pool, as bytes [layers, pages, page] on huge pages, and as each layer's cache."""
    dtype = port.get_element_type()
    page = [size.get_length() for size in list(port.get_partial_shape())[1:]]
    page_bytes = int(np.prod(page)) * dtype.bitwidth // 8
    layers = max(POOL_BYTES // 2 // (count * page_bytes), 1)
    memory = mmap.mmap(-1, layers * count * page_bytes, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    pool = np.frombuffer(memory, np.uint8).reshape(layers, count, page_bytes)
    return pool, [ov.Tensor(layer, ov.Shape([count, *page]), dtype) for layer in pool]


def _prepare(
    problem: Problem, inputs: tuple[Array, ...], threads: int, dtype: Any, settings: dict[str, Any]
) -> tuple[Call, Array]:
    settings = settings | {
        "INFERENCE_PRECISION_HINT": dtype,
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": True,
        "ENABLE_HYPER_THREADING": True,
    }
    model = ov.Core().compile_model(_model(problem, dtype), "CPU", settings)
    request, table, (q, k, v) = model.create_infer_request(), problem.table(_PAGE_SIZE), inputs
    pools, caches = zip(
        *(_pages(model.input(i), table.max() + 1) for i in (_K_CACHE, _V_CACHE)), strict=True
    )
    layers = itertools.cycle(zip(*caches, strict=False))

    def set_step(rows: tuple[Array, ...], pages: Array, cached: int, new: int) -> None:
        starts = np.arange(len(pages) + 1)
        step = [cached] * len(pages), starts * new, pages.flatten(), starts * pages.shape[1]
        for index, values in enumerate(rows):
            request.set_input_tensor(index, _tensor(values, dtype))
        for index, numbers in enumerate((*step, cached + new), _V_CACHE + 1):
            request.set_input_tensor(index, ov.Tensor(np.array(numbers, np.int32)))

    def call() -> None:
        k_cache, v_cache = next(layers)
        request.set_input_tensor(_K_CACHE, k_cache)
        request.set_input_tensor(_V_CACHE, v_cache)
        request.infer(share_outputs=True)

    # Its own writer fills the first sequence's pages. A prompt for each spares a long prefill.
    idle = np.zeros((problem.context, HEADS, HEAD_DIM), np.float32)
    set_step((idle, k, v), table[0][:, None], 0, _PAGE_SIZE)
    call()
    for pool in pools:
        pool[0, table[1:]] = pool[0, table[0]]
        pool[1:] = pool[0]
    new = (np.tile(x[-problem.queries :], (problem.batch, 1, 1)) for x in (k, v))
    set_step((q, *new), table, problem.context - problem.queries, problem.queries)
    call()
    return call, _floats(request.get_output_tensor())


def ways(
    problem: Problem, inputs: tuple[Array, ...], threads: int
) -> Iterator[tuple[str, Callable[[], tuple[Call, Array]]]]:
    """Each type that the processor can compute in, with each cache that is as exact as asked."""
    has_bfloat16 = "BF16" in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    for dtype in (ov.Type.f32, *([ov.Type.bf16] if has_bfloat16 else [])):
        own = dtype.get_type_name()
        caches: dict[str, dict[str, Any]] = {}
        if problem.cache == "bfloat16":
            for cache in ("f16", "f32") if own == "f32" else ("bf16",):
                caches[cache] = {"KEY_CACHE_PRECISION": cache, "VALUE_CACHE_PRECISION": cache}
        else:
            values = "u8" if problem.cache == "int8" else "u4"
            for mode in ("token", "channel"):
                caches[f"u8 by {mode}, {values}"] = {
                    "KEY_CACHE_PRECISION": "u8",
                    "VALUE_CACHE_PRECISION": values,
                    "KEY_CACHE_QUANT_MODE": f"BY_{mode.upper()}",
                }
        for cache, settings in caches.items():
            yield (
                f"{own} over {cache}",
                partial(_prepare, problem, inputs, threads, dtype, settings),
            )
