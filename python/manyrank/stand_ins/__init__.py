"""Stand-ins for libraries that cannot run on virtual devices. `path/` is on a job's PYTHONPATH."""
