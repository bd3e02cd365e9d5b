"""Run distributed PyTorch on N virtual GPUs. Importing this package changes nothing."""
