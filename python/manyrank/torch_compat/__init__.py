"""Makes PyTorch see virtual CUDA devices. Only what must be Python is here; see pytorch/.

registry.py explains how a patch of torch is declared, and installation.py applies the patches.
Importing this package does not import torch, but importing most of its modules does.
"""

from manyrank.torch_compat.state import is_installed, native

__all__ = ["is_installed", "native"]
