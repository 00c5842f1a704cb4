"""vllm-ascend's own kernels for W8A8 experts."""

import torch
import torch_npu


def grouped_matmul_swiglu_quant_weight_nz(
    x, weight, weight_scale, x_scale, group_list, *, bias, swiglu_limit
):
    """`group_list` has each expert's last row."""
    assert bias is None
    assert not swiglu_limit
    assert torch_npu.get_npu_format(weight) == torch_npu._formats.NZ
    [products] = torch_npu.npu_grouped_matmul(
        [x],
        [weight],
        scale=[weight_scale],
        per_token_scale=[x_scale],
        group_list=group_list.diff(prepend=group_list.new_zeros(1)),
        split_item=2,
        group_type=0,
        group_list_type=1,
        output_dtype=torch.float32,
    )
    return *torch_npu.npu_dynamic_quant(torch_npu.npu_swiglu(products)), None


def npu_dequant_swiglu_quant(
    x,
    *,
    weight_scale,
    activation_scale,
    bias,
    quant_scale,
    quant_offset,
    group_index,
    activate_left,
    quant_mode,
    swiglu_mode,
    clamp_limit,
):
    """For a shared expert, whose rows are one group."""
    assert (bias, quant_scale, quant_offset) == (None, None, None)
    assert (x.dtype, activate_left, quant_mode, clamp_limit) == (torch.int32, True, 1, 0)
    assert group_index.tolist() == [len(x)]
    products = x * weight_scale * activation_scale[:, None]
    return torch_npu.npu_dynamic_quant(torch_npu.npu_swiglu(products))
