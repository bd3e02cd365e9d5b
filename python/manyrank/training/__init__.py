"""Observers of modules, optimizers and data, in a rank that trains."""
