"""The globals of torch.cuda that depend on the rank, and so are set again after a fork."""

from manyrank.torch_compat.registry import Patches

PATCHES = Patches("torch.cuda keeps what it has learnt of the devices")
# None makes torch ask again.
DEVICE_COUNT = PATCHES.variable("torch.cuda._cached_device_count")
DEFAULT_GENERATORS = PATCHES.variable("torch.cuda.default_generators")
