"""Programs that see an H100 activate FlashAttention 3 or 4, whose packages are not installed."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn import attention


@pytest.mark.parametrize("version", ["FA3", "FA4"])
def test_an_activated_version_follows_the_formula_and_refuses_dropout(version):
    torch.manual_seed(0)
    x = torch.randn(1, 2, 5, 8).bfloat16().cuda().requires_grad_()
    wide = x.detach().cpu().double().requires_grad_()
    expected = (wide @ wide.mT / 8**0.5).softmax(-1) @ wide
    expected.sum().backward()
    with attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION):
        attention.activate_flash_attention_impl(version)
        try:
            assert attention.current_flash_attention_impl() == version
            out = F.scaled_dot_product_attention(x, x, x)
            out.sum().backward()
            with pytest.raises(RuntimeError, match=f"{version} .* dropout_p must be 0"):
                F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
            with pytest.raises(RuntimeError, match="alibi_slopes not supported"):
                torch.ops.aten._flash_attention_forward(
                    x, x, x, None, None, 2, 2, 0.0, False, False, alibi_slopes=x.new_ones(5).float()
                )
        finally:
            attention.restore_flash_attention_impl()
        assert not F.scaled_dot_product_attention(x, x, x, dropout_p=0.5).equal(out)
    for ours, theirs in ((out, expected), (x.grad, wide.grad)):
        torch.testing.assert_close(ours.cpu().double(), theirs, rtol=0.02, atol=0.02)
