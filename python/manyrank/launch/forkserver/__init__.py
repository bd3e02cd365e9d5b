"""`manyrank.run`. The caller may have used torch, so a server that has not forks the ranks."""
