"""What a virtual GPU says that it is, to torch and to nvidia-smi."""

import uuid

NAME = "manyrank virtual GPU"
CAPABILITY = (9, 0)
CUDA_VERSION = (13, 0)  # that of the stand-in runtime, libcudart.so.13
DRIVER_VERSION = "580.65.06"  # the oldest that this CUDA accepts


def uuid_of(device: int) -> uuid.UUID:
    return uuid.UUID(int=device + 1)
