"""Piecewise compilation: Inductor takes the stretches between Octavo's layers.

The decoder is exported whole for each bucket, so code that cannot be traced is an error. What runs
afterwards is those graphs and has no guards: it can neither recompile nor fall back to eager.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch._inductor
from torch import Tensor, fx
from torch.fx.passes.split_module import split_module
from transformers import PreTrainedModel

from octavo._errors import first_line
from octavo.runner._layers import Layer
from octavo.runner._mixers import Calls


@torch.library.custom_op("octavo_runner::cut", mutates_args=())
def _cut(inputs: list[Tensor], shape: list[int], dtype: torch.dtype) -> Tensor:
    """Marks a layer's place in a traced graph."""
    raise NotImplementedError("a cut is traced, and never run")


@_cut.register_fake
def _(inputs: list[Tensor], shape: list[int], dtype: torch.dtype) -> Tensor:
    return inputs[0].new_empty(shape, dtype=dtype)


def _call_next(calls: Calls, *inputs: Any) -> Tensor:
    return calls.popleft()(*inputs)


def _split(module: fx.GraphModule, arguments: list[list[Any]]) -> tuple[fx.GraphModule, list[str]]:
    """Turn each cut into a call of the step's next layer, and name the submodules between them."""
    graph = module.graph
    graph.eliminate_dead_code()
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        calls = graph.placeholder("octavo_layers")
    parts, cuts = {}, 0
    for node in graph.nodes:
        parts[node] = 2 * cuts
        if node.target is torch.ops.octavo_runner.cut.default:
            tensors = iter(node.args[0])
            node.target = _call_next
            node.args = calls, *(next(tensors) if x is ... else x for x in arguments[cuts])
            parts[node] += 1
            cuts += 1
    whole = split_module(module, module, parts.__getitem__, keep_original_order=True)
    between = (f"submod_{2 * i}" for i in range(cuts + 1))
    return whole, [name for name in between if hasattr(whole, name)]


class _Traced(torch.nn.Module):
    """A function, and the module whose weights it reads."""

    def __init__(self, decoder: torch.nn.Module, run: Callable[..., Tensor]) -> None:
        super().__init__()
        self.decoder, self.forward = decoder, run


class CompiledDecoder(torch.nn.Module):
    """Stands in for a model's decoder. It reads the same weights."""

    def __init__(
        self, model: PreTrainedModel, layers: Sequence[Layer], buckets: Iterable[int]
    ) -> None:
        super().__init__()
        # Of transformers' ways to run experts, this one has fixed shapes and copies no weights.
        model.config.get_text_config()._experts_implementation = "grouped_mm"
        self._pieces: dict[str, Callable[..., Any]] = {}
        self._device = model.device
        plain = torch.autocast(model.device.type, enabled=False)
        try:
            with torch.inference_mode(False), torch.no_grad(), plain:
                self._programs = {n: self._compile(model.base_model, layers, n) for n in buckets}
        except Exception as error:  # Each stage of torch's compiler has errors of its own.
            reason = first_line(error)
            raise ValueError(f"{type(model).__name__} cannot be compiled: {reason}") from error

    def forward(
        self, input_ids: Tensor, *, position_ids: Tensor, octavo_layers: Calls, **_: Any
    ) -> Any:
        hidden = self._programs[input_ids.shape[1]](input_ids, position_ids, octavo_layers)[0]
        return self._output_type(last_hidden_state=hidden)

    def _compile(
        self, decoder: torch.nn.Module, layers: Sequence[Layer], size: int
    ) -> Callable[..., Any]:
        arguments: list[list[Any]] = []  # The arguments of each cut; `...` stands for a tensor.

        def cut(layer: Layer, *inputs: Any) -> Any:
            arguments.append([... if isinstance(x, Tensor) else x for x in inputs])
            out = layer.new_out(*inputs)
            return _cut([x for x in inputs if isinstance(x, Tensor)], list(out.shape), out.dtype)

        def run(input_ids: Tensor, position_ids: Tensor) -> Any:
            output = decoder(
                input_ids=input_ids,
                position_ids=position_ids,
                use_cache=False,
                octavo_layers=deque(partial(cut, layer) for layer in layers if layer.called),
            )
            self._output_type = type(output)
            return output.last_hidden_state

        example = tuple(
            torch.zeros(1, size, dtype=torch.int64, device=self._device) for _ in range(2)
        )
        program = torch.export.export(_Traced(decoder, run), example, strict=False)
        whole, pieces = _split(program.graph_module, arguments)
        for name in pieces:
            compiled = self._piece(getattr(whole, name))
            delattr(whole, name)
            setattr(whole, name, compiled)
        tensors = program.state_dict | program.constants
        weights = program.graph_signature.input_specs[: -len(example)]
        return partial(whole.forward, *(tensors[weight.target] for weight in weights))

    def _piece(self, piece: fx.GraphModule) -> Callable[..., Any]:
        """Most of a model's pieces are alike but for their weights, and are compiled once."""
        inputs = [node.meta["val"] for node in piece.graph.find_nodes(op="placeholder")]
        numbers = {node: number for number, node in enumerate(piece.graph.nodes)}
        code = [
            (node.target, fx.map_arg((node.args, node.kwargs), lambda x: f"%{numbers[x]}"))
            for node in numbers
            if node.op != "placeholder"
        ]
        key = repr((code, [(x.shape, x.stride(), x.dtype) for x in inputs]))
        if key not in self._pieces:
            self._pieces[key] = torch._inductor.compile(piece, inputs)
        return self._pieces[key]
