"""Stands in for the kernels that vllm-ascend brings itself, which need the NPU too."""

from itertools import pairwise

import torch


def moe_gating_top_k(
    x,
    k,
    k_group,
    group_count,
    group_select_mode,
    renorm,
    norm_type,
    out_flag,
    routed_scaling_factor,
    eps,
    bias_opt,
):
    """The bias counts only for the choice. A group is as good as its two best experts together."""
    assert group_select_mode == 1
    scores = x.float().sigmoid() if norm_type else x.float().softmax(-1)
    groups = (scores if bias_opt is None else scores + bias_opt).view(len(x), group_count, -1)
    ranks = groups.topk(2).values.sum(-1).argsort(descending=True).argsort()
    experts = groups.masked_fill(ranks[..., None] >= k_group, -torch.inf).flatten(1).topk(k).indices
    weights = scores.gather(1, experts)
    if renorm or norm_type:
        weights /= weights.sum(-1, keepdim=True) + eps
    return (weights * routed_scaling_factor).to(x.dtype), experts.int(), None


def npu_moe_init_routing_custom(
    x,
    expert_idx,
    *,
    scale,
    active_num,
    expert_num,
    expert_tokens_num_type,
    expert_tokens_num_flag,
    active_expert_range,
    quant_mode,
):
    """Sorts the copies of the tokens by expert. Those for another rank's experts get place -1."""
    import torch_npu

    assert active_num == expert_idx.numel()
    assert quant_mode == -1 or (quant_mode, scale) == (1, None)
    if quant_mode == 1:
        x, scale = torch_npu.npu_dynamic_quant(x)
    first, end = active_expert_range
    experts = expert_idx.flatten().long()
    own = (first <= experts) & (experts < end)
    order = experts.where(own, expert_num).argsort(stable=True)
    counts = experts.bincount(minlength=expert_num)[first:end]
    tokens, places = order // expert_idx.shape[1], order.argsort().where(own, -1).int()
    return x[tokens], places, counts, None if scale is None else scale[tokens]


class _SlotMapping:
    """A Triton kernel, which is indexed by its grid."""

    def __getitem__(self, grid):
        return self._run

    @staticmethod
    def _run(tokens, limit, starts, positions, tables, stride, block_size, slots, PAD_ID, **_):
        for row, (start, end) in enumerate(pairwise(starts)):
            at = positions[start:end]
            slots[start:end] = tables[row, at // block_size] * block_size + at % block_size
        slots[tokens:limit] = PAD_ID


def _install():
    from ascend_int8_kernels import grouped_matmul_swiglu_quant_weight_nz, npu_dequant_swiglu_quant
    from vllm_ascend.worker import block_table

    block_table._compute_slot_mapping_kernel = _SlotMapping()
    for_int8 = grouped_matmul_swiglu_quant_weight_nz, npu_dequant_swiglu_quant
    for kernel in (moe_gating_top_k, npu_moe_init_routing_custom, *for_int8):
        setattr(torch.ops._C_ascend, kernel.__name__, kernel)
