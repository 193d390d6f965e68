"""The gated delta rule and KDA of flash-linear-attention. One kernel serves all its functions."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

import octavo
from octavo._check import Check
from octavo._tensors import dense_rows
from octavo.compat._attention import equal_lens
from octavo.compat._tracing import Arguments, traceable

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
    "fused_recurrent_kda",
]


def _results(given: Arguments) -> tuple[Tensor, Tensor | None]:
    k, v, offsets = given["k"], given["v"], given.get("cu_seqlens")
    if not given.get("output_final_state"):
        return v.new_empty(v.shape), None
    v_first = given.get("state_v_first") or given.get("transpose_state_layout")
    seqs = v.shape[0] if offsets is None else offsets.shape[0] - 1
    dims = (v.shape[3], k.shape[3]) if v_first else (k.shape[3], v.shape[3])
    return v.new_empty(v.shape), v.new_empty((seqs, v.shape[2], *dims), dtype=torch.float32)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: None = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """As ``fused_recurrent_gated_delta_rule``, whatever the ``chunk_size``, but in q's dtype."""
    check = Check("chunk_gated_delta_rule")
    check.unsupported(cp_context=cp_context)
    check.unsupported(False, return_intermediate_states=return_intermediate_states)
    kwargs.pop("chunk_size", None)
    out, state = fused_recurrent_gated_delta_rule(
        q,
        k,
        v,
        g,
        beta=beta,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        **kwargs,
    )
    return out.to(q.dtype), state


@traceable(_results)
def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Run ``[batch, tokens, heads, dim]`` tensors, and return the output and the final states.

    States are ``[seqs, v_heads, k_dim, v_dim]``, and ``initial_state`` is left as it is. With
    ``cu_seqlens`` the batch is 1, and holds the sequences back to back. ``gk`` is a log decay for
    each key channel, which adds to ``g``.
    """
    call = _Call("gated_delta_rule", q, k, v, cu_seqlens, state_v_first, kwargs | {"gv": gv})
    if g is None and not use_gate_in_kernel:
        g = v.new_zeros(v.shape[:3])
    g = call.gate("g", g)
    if use_gate_in_kernel:
        if dt_bias is not None:
            g = g + call.check.shape("dt_bias", dt_bias, "v_heads")
        g = -call.check.shape("A_log", A_log, "v_heads").float().exp() * softplus(g)
    if gk is not None:
        g = g[..., None] + call.gate("gk", gk, "k_dim")
    if beta is None:
        beta = v.new_ones(v.shape[:3])
    beta = call.beta(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    return call.run(g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel)


chunk_gdn = chunk_gated_delta_rule
fused_recurrent_gdn = fused_recurrent_gated_delta_rule


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: None = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """As ``fused_recurrent_kda``, whatever the ``chunk_size``, but in q's dtype."""
    check = Check("chunk_kda")
    check.unsupported(cp_context=cp_context)
    check.unsupported(False, return_intermediate_states=return_intermediate_states)
    kwargs.pop("chunk_size", None)
    out, state = fused_recurrent_kda(
        q,
        k,
        v,
        g,
        beta,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        lower_bound=lower_bound,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        **kwargs,
    )
    return out.to(q.dtype), state


@traceable(_results)
def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """As ``fused_recurrent_gated_delta_rule``, where ``g`` is ``[batch, tokens, v_heads, k_dim]``.

    With ``use_gate_in_kernel``, the log decay is ``-exp(A_log) softplus(g + dt_bias)``, or, given
    a ``lower_bound``, ``lower_bound sigmoid(exp(A_log) (g + dt_bias))``.
    """
    call = _Call("kda", q, k, v, cu_seqlens, state_v_first, kwargs)
    g = call.gate("g", g, "k_dim")
    if use_gate_in_kernel:
        if dt_bias is not None:
            sizes = g.shape[2:]
            flat = getattr(dt_bias, "ndim", 1) == 1
            dims = (sizes.numel(),) if flat else ("v_heads", "k_dim")
            g = g + call.check.shape("dt_bias", dt_bias, *dims).reshape(sizes)
        rate = g.new_ones(())
        if A_log is not None:
            rate = call.check.shape("A_log", A_log, "v_heads").float().exp()[:, None]
        g = -rate * softplus(g) if lower_bound is None else lower_bound * (rate * g).sigmoid()
    beta = call.beta(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    return call.run(g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel)


class _Call:
    """All of a call but its decay. `others` are the arguments that must be None."""

    def __init__(
        self,
        name: str,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens: Tensor | None,
        state_v_first: bool,
        others: dict[str, Any],
    ) -> None:
        self.check = check = Check(name)
        if "transpose_state_layout" in others:
            notice = "transpose_state_layout is the old name of state_v_first"
            if state_v_first:
                check.fail(f"{notice}, so only one may be given")
            warnings.warn(notice, DeprecationWarning, stacklevel=4)
            state_v_first = others.pop("transpose_state_layout")
        check.unsupported(**others)
        self._tokens = ("seqs" if cu_seqlens is None else 1, "tokens")
        self._q = check.shape("q", q, *self._tokens, "k_heads", "k_dim")
        self._k = check.shape("k", k, *self._tokens, "k_heads", "k_dim")
        self._v = check.shape("v", v, *self._tokens, "v_heads", "v_dim")
        self._lens = (
            equal_lens(q) if cu_seqlens is None else check.lengths("cu_seqlens", cu_seqlens)
        )
        self._v_first = state_v_first

    def gate(self, name: str, gate: Tensor | None, *dims: str) -> Tensor:
        return self.check.shape(name, gate, *self._tokens, "v_heads", *dims).float()

    def beta(self, beta: Tensor, sigmoid: bool, allow_neg_eigval: bool) -> Tensor:
        beta = self.gate("beta", beta)
        if sigmoid:
            return beta.sigmoid() * (2 if allow_neg_eigval else 1)
        if allow_neg_eigval:
            self.check.fail("allow_neg_eigval is True, but needs use_beta_sigmoid_in_kernel")
        return beta

    def run(
        self,
        g: Tensor,
        beta: Tensor,
        scale: float | None,
        initial_state: Tensor | None,
        output_final_state: bool,
        normalize_qk: bool,
    ) -> tuple[Tensor, Tensor | None]:
        check, q, k, v, lens = self.check, self._q, self._k, self._v, self._lens
        check.constant(scale=scale)
        state = v.new_empty((len(lens), v.shape[2], k.shape[3], v.shape[3]), dtype=torch.float32)
        laid_out = state.mT if self._v_first else state
        if initial_state is None:
            state.zero_()
        else:
            dims = ("v_dim", "k_dim") if self._v_first else ("k_dim", "v_dim")
            laid_out.copy_(check.shape("initial_state", initial_state, "seqs", "v_heads", *dims))
        dtype = v.dtype if q.dtype == k.dtype == v.dtype else torch.float32
        q_rows, k_rows, v_rows = (dense_rows(x.flatten(0, 1).to(dtype)) for x in (q, k, v))
        out = octavo.gated_delta_rule(
            q_rows,
            k_rows,
            v_rows,
            dense_rows(g.flatten(0, 1).float()),
            beta.flatten(0, 1),
            state,
            lens,
            torch.arange(len(lens), dtype=torch.int32, device=lens.device),
            scale=scale,
            normalize_qk=normalize_qk,
        )
        return out.view(v.shape).to(v.dtype), laid_out.contiguous() if output_final_state else None
