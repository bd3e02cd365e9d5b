"""Plots the table that reduction_error prints: reduction_error | python THIS error.png"""

import argparse
import csv
import sys

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("picture")
picture = parser.parse_args().picture
rows = list(csv.DictReader(sys.stdin))
if not rows or "ranks" not in rows[0]:
    parser.error("standard input is not the output of reduction_error")

ranks = [int(row.pop("ranks")) for row in rows]
figure = Figure(figsize=(7, 4), layout="constrained")
axes = figure.subplots()
for name in rows[0]:
    axes.loglog(ranks, [100 * float(row[name]) for row in rows], "o-", label=name)
axes.set_xticks(ranks, [f"{count:,}" for count in ranks])
axes.set_xticks([], minor=True)
axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}%"))
axes.yaxis.set_minor_formatter(NullFormatter())
axes.set(xlabel="ranks", ylabel="distance from the exact sum", title="Summing bfloat16 gradients")
axes.grid(alpha=0.3)
axes.legend(title="reduced in")
figure.savefig(picture, dpi=110)
