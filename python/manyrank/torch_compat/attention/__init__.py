"""Fused attention on the virtual devices, in memory that is linear in the length."""

from manyrank.torch_compat.attention import choice, entry_points, flash_attn_finder, flex, versions


def install() -> None:
    for patches in (choice.PATCHES, entry_points.KERNELS, flex.PATCHES, versions.PATCHES):
        patches.apply()
    flash_attn_finder.install()
