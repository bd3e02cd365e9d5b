"""A failure names the poison only if it is about NaNs, and they have the poison's bits."""

import math

import pytest
import torch

from manyrank.torch_compat import failures


def padded(dtype=torch.float32):
    tensor = torch.empty(8, dtype=dtype, device="cuda")
    tensor[:5] = 1
    return tensor


def hint_from(check, *values):
    with pytest.raises((AssertionError, ValueError)) as caught:
        check(*values)
    hint = failures.note_poison(caught.value)
    assert failures.note_poison(caught.value) == hint
    assert getattr(caught.value, "__notes__", []) == ([hint] if hint else [])
    return hint.partition(" with the bits of poison")[0]


def require_finite(x, unrelated=None):
    assert x.isfinite().all()


def require_finite_loss(loss):
    if math.isnan(loss):
        raise ValueError(f"the loss is {loss}")


def require_nine(x):
    assert len(x) == 9


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_poison_is_named_in_a_tensor_and_in_what_is_computed_from_it(dtype):
    assert hint_from(require_finite, padded(dtype)) == "`x` has 3 NaNs"
    assert hint_from(require_finite, padded(dtype)[1::2]) == "`x` has 2 NaNs"
    assert hint_from(require_finite_loss, padded(dtype)[7].item()) == "`loss` has a NaN"


def test_poison_is_named_after_arithmetic_and_in_a_librarys_check():
    assert hint_from(require_finite_loss, (padded() * 2).sum().item()) == "`loss` has a NaN"
    ones = torch.ones(8)
    assert hint_from(torch.testing.assert_close, {"w": padded().cpu()}, {"w": ones}).endswith(
        "['w']` has 3 NaNs"
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_programs_own_nans_are_not_blamed_on_poison(dtype):
    nans = torch.zeros(64, dtype=dtype, device="cuda") / 0
    assert hint_from(require_finite, nans) == ""
    assert hint_from(require_finite_loss, nans.sum().item()) == ""


def test_poison_that_has_no_part_in_the_failure_is_not_named():
    assert hint_from(require_nine, padded()) == ""
    assert hint_from(require_finite, torch.ones(1, device="cuda") / 0, padded()) == ""
    mixed = padded()
    mixed[0] = math.nan
    assert hint_from(require_finite, mixed) == ""
