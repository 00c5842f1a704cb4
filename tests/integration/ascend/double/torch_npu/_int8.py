"""The kernels of W8A8."""

import torch


def _to_int8(values):
    return values.round().clamp(-128, 127).to(torch.int8)


def npu_quantize(input, scales, zero_points, dtype, axis=1, div_mode=True):
    assert (dtype, axis, div_mode) == (torch.qint8, -1, False)
    assert input.dtype == scales.dtype == zero_points.dtype
    return _to_int8(input.float() * scales + zero_points)


def npu_dynamic_quant(input, *, dst_type=None):
    assert dst_type in (None, torch.int8)
    scales = input.float().abs().amax(-1) / 127
    return _to_int8((input / scales[..., None]).nan_to_num()), scales


def npu_quant_matmul(x1, x2, scale, *, pertoken_scale=None, bias=None, output_dtype=None):
    """A bias of integers is added before the scales, and any other after them. int32 gets none."""
    assert x1.dtype == x2.dtype == torch.int8
    assert scale.shape == x2.shape[1:]
    assert scale.dtype in (torch.float32, torch.int64, torch.bfloat16)
    if scale.dtype == torch.int64:
        scale = scale.int().view(torch.float32)
    product = x1.float() @ x2.float()
    if bias is not None and bias.dtype == torch.int32:
        product, bias = product + bias, None
    if output_dtype != torch.int32:
        product *= scale
    if pertoken_scale is not None:
        product *= pertoken_scale[:, None]
    return (product if bias is None else product + bias).to(output_dtype)
