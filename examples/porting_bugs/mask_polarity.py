"""True means hidden on Ascend, and seen in torch. No error says so. Fix: hw.attention."""

import torch
import torch.nn.functional as F

import accel

hw = accel.get_accelerator()
q, k, v = torch.randn(3, 2, 4, 6, 8, device=hw.device)
mask = torch.ones(6, 6, dtype=torch.bool, device=hw.device).tril()
if hw.device.type == "npu":
    from torch_npu import npu_fusion_attention

    out = npu_fusion_attention(q, k, v, 4, "BNSD", atten_mask=mask, scale=8**-0.5)[0]
else:
    out = F.scaled_dot_product_attention(q, k, v, mask)
assert out[:, :, 0].allclose(v[:, :, 0], atol=1e-5), "the first token saw the future"  # breaks: own check
