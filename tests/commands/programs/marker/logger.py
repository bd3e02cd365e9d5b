"""Needs a package that is not installed. The conftest.py puts a stub in its place."""

import absent_tracker


def run_name():
    return absent_tracker.init()
