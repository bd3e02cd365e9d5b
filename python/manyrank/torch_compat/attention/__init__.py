"""Fused attention on the virtual devices, in memory that is linear in the length."""

from manyrank.torch_compat.attention import choice, entry_points, flex


def install() -> None:
    for patches in (choice.PATCHES, entry_points.KERNELS, flex.PATCHES):
        patches.apply()
