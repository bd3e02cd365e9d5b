"""Stand-ins for the compiled Adam kernels of DeepSpeed and Apex, as PyTorch ops."""
