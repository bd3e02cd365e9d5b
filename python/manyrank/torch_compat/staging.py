"""Orders the copies of an asynchronous checkpoint after the ops that wrote its tensors."""

from collections.abc import Callable
from typing import Any

import torch

from manyrank.torch_compat.registry import Patches
from manyrank.torch_compat.state import native

NOTICE = (
    "DefaultStager copies on a stream that does not wait for the current one, and was taken to wait"
)
MODULE = "torch.distributed.checkpoint.staging"

PATCHES = Patches(
    "PyTorch's stager waits for nothing, so its ordinary use would be a stream race",
    after_import=MODULE,
)


@PATCHES.wrap(f"{MODULE}.DefaultStager.stage")
def _stage(stage: Callable[..., Any], stager: Any, /, *args: Any, **options: Any) -> Any:
    if (stream := stager._staging_stream) is not None:
        stream.wait_stream(torch.accelerator.current_stream(stream.device))
        native().notice(NOTICE)
    return stage(stager, *args, **options)
