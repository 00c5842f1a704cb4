"""Stands in for vllm-ascend's kernels for Qwen3.5: its own operators, and those in Triton."""

from itertools import pairwise

import torch
import torch.nn.functional as F


def npu_gemma_rms_norm(x, gamma, epsilon=1e-6):
    return _normed(x, 1 + gamma.float(), epsilon), None


def npu_fused_gdn_gating(A_log, a, b, dt_bias):
    decay = -A_log.float().exp() * F.softplus(a.float() + dt_bias)
    return decay[None], b.sigmoid()[None]


def npu_causal_conv1d_custom(
    output,
    x,
    weight,
    conv_state,
    bias_opt,
    query_start_loc_opt,
    cache_indices_opt,
    initial_state_mode_opt,
    num_accepted_tokens_opt,
    activation_mode,
    pad_slot_id,
    run_mode,
):
    """A state is the last inputs, oldest first. A decode (mode 1) always reads it."""
    assert (bias_opt, num_accepted_tokens_opt, activation_mode) == (None, None, 1)
    assert conv_state.is_contiguous()
    for row, (start, end) in enumerate(pairwise(query_start_loc_opt.tolist())):
        state = conv_state[int(cache_indices_opt[row].flatten()[0])]
        earlier = state if run_mode or initial_state_mode_opt[row] else torch.zeros_like(state)
        inputs = torch.cat([earlier, x[start:end]])
        output[start:end] = F.silu((inputs.float().unfold(0, len(weight), 1) * weight.T).sum(-1))
        state.copy_(inputs[-len(state) :])


def npu_recurrent_gated_delta_rule(
    query, key, value, state, *, beta, scale, actual_seq_lengths, ssm_state_indices, g
):
    """A token for each row. Its states are (heads, value, key)."""
    assert state.is_contiguous()
    assert actual_seq_lengths.tolist() == [0] + [1] * len(query)
    slots = ssm_state_indices[: len(query)].long()
    output, after = _delta(state[slots].mT.float(), query * scale, key, value, g, beta)
    state[slots] = after.mT.to(state.dtype)
    return output


def _delta(state, query, key, value, g, beta):
    """One token of the gated delta rule, on states of (rows, heads, key, value)."""
    copies = value.shape[1] // key.shape[1]
    query, key = (each.float().repeat_interleave(copies, 1)[..., None] for each in (query, key))
    state = state * g.exp()[..., None, None]
    state = state + key * ((value - (state * key).sum(2)) * beta[..., None])[:, :, None]
    return (state * query).sum(2).to(value.dtype), state


def _chunk_gated_delta_rule(q, k, v, g, beta, initial_state, cu_seqlens, **options):
    assert options["use_qk_l2norm_in_kernel"]
    inputs = _l2norm(q) * q.shape[-1] ** -0.5, _l2norm(k), v, g, beta
    output, states = torch.empty_like(v), list(initial_state.float().split(1))
    for row, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        for at in range(start, end):
            output[:, at], states[row] = _delta(states[row], *(each[:, at] for each in inputs))
    return output, torch.cat(states)


def _clear_ssm_states(ssm_states, has_initial_state):
    ssm_states[~has_initial_state.bool()] = 0


def _l2norm(x):
    return (x * (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def _normed(x, weight, eps):
    return (F.rms_norm(x.float(), x.shape[-1:], eps=eps) * weight).to(x.dtype)


def _gated_norm(x, weight, bias, eps, z, group_size, norm_before_gate, is_rms_norm):
    assert (bias, group_size, norm_before_gate, is_rms_norm) == (None, None, True, True)
    return _normed(x, weight * F.silu(z.float()), eps), None, None


def _split_qkv_rmsnorm_mrope(
    qkv, q_weight, k_weight, cos_sin, num_q_heads, num_kv_heads, head_size, eps, rope_dim, **options
):
    assert options["is_interleaved"]
    heads, parts = qkv.view(len(qkv), -1, head_size), 1 + options.get("has_gate", False)
    gated, key, value = heads.split([parts * num_q_heads, num_kv_heads, num_kv_heads], dim=1)
    pairs = torch.arange(rope_dim // 2)
    axes = (pairs % 3).where(pairs < 3 * torch.tensor(options["mrope_section"])[pairs % 3], 0)
    cos, sin = (half[axes, :, pairs].T[:, None] for half in cos_sin.chunk(2, -1))

    def rotated(x):
        low, high, rest = x.split([len(pairs), len(pairs), head_size - rope_dim], dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)

    query, key = _normed(gated[:, ::parts], q_weight, eps), _normed(key, k_weight, eps)
    gate = gated[:, 1::2] if parts == 2 else gated[:, :0]
    return [each.flatten(1) for each in (rotated(query), rotated(key), value, gate)]


def _as_if_replayed(dummy_run):
    """The double captures no graph. With one, a dummy pass reads the tables and runs attention."""

    def run(runner, *arguments, **options):
        if runner._has_gdn and runner.attn_groups:
            options["force_attention"] = True
        return dummy_run(runner, *arguments, **options)

    return run


def _install():
    from vllm_ascend.ops import gdn, layernorm
    from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

    NPUModelRunner._dummy_run = _as_if_replayed(NPUModelRunner._dummy_run)
    gdn.chunk_gated_delta_rule, gdn.l2norm_fwd = _chunk_gated_delta_rule, _l2norm
    gdn.clear_ssm_states, layernorm.layer_norm_fwd_npu = _clear_ssm_states, _gated_norm
    torch.ops.vllm.triton_split_qkv_rmsnorm_mrope = _split_qkv_rmsnorm_mrope
    for name, kernel in globals().items():
        if name.startswith("npu_"):
            setattr(torch.ops._C_ascend, name, kernel)
