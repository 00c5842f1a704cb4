"""vllm-ascend's own kernel for W8A8 experts."""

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
