"""Mistakes that people make in distributed code, each beside its corrected twin."""
