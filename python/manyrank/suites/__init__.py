"""Ties a job's findings to the tests of a pytest that runs inside the job."""
