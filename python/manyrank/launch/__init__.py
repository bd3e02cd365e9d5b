"""Starts the processes of a job, watches them, and leaves none behind."""
