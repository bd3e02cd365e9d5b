"""`manyrank conform`: records what real NCCL computes, and replays it on the fake."""
