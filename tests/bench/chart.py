"""Draws the time of each step: chart.py FILE.svg '{"NAME": [MILLISECONDS, ...]}'"""

import json
import sys

import matplotlib
from matplotlib.figure import Figure

path, lines = sys.argv[1], json.loads(sys.argv[2])
matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "berth"})
figure = Figure(figsize=(7, 3.2), layout="constrained")
axes = figure.subplots()
for name, times in lines.items():
    axes.plot(range(1, len(times) + 1), times, label=name, linewidth=1.2)
axes.set(xlabel="Step", ylabel="Milliseconds a step", ylim=0)
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False)
figure.savefig(path, metadata={"Date": None, "Creator": None})
