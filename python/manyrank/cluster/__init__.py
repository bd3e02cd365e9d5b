"""Hosts and launchers: what a job on many nodes looks like from inside."""
