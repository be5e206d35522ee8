"""The fused kernel takes no additive mask. Fix: hw.attention with an accel.Mask."""

import torch
import torch.nn.functional as F

import accel

hw = accel.get_accelerator()
q, k, v = torch.randn(3, 2, 4, 6, 8, device=hw.device)
mask = torch.full((6, 6), -10000.0, device=hw.device).triu(1)
if hw.device.type == "npu":
    from torch_npu import npu_fusion_attention

    out = npu_fusion_attention(q / 8**0.5, k, v, 4, "BNSD", atten_mask=mask)[0]  # breaks: attention-mask
else:
    out = F.scaled_dot_product_attention(q, k, v, mask)
