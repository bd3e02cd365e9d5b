"""Ends a process of a rank that a dry run leaves out, before it spends seconds on loading torch."""

import os
import sys

sys.stdout.flush()
os._exit(0)
