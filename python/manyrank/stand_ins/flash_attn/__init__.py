"""What `import flash_attn` gives in a job: FlashAttention 2's functions for training."""
