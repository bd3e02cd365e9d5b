"""Small questions to PyTorch's "cuda" device, real or virtual. Each module is a section.

A section's PROBES maps a name to a function that returns a result. Recordings hold the names, so a
name keeps its meaning for good: to change a probe, add another. A replay compares every key of a
result except "notes". The key "raw" goes to the archive of logs, and not into the recording.
"""
