"""Times a piece of work and prints one row of a Markdown table for it."""

import math
import time


def percentile(samples, share):
    return sorted(samples)[math.ceil(share * len(samples)) - 1]


def report(name, samples):
    """Prints the row, and returns the median in milliseconds."""
    p50, p99 = (1000 * percentile(samples, share) for share in (0.5, 0.99))
    print(f"| {name} | {len(samples)} | {p50:.2f} ms | {p99:.2f} ms |", flush=True)
    return p50


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure(name, runs, work):
    """The first tenth of the runs, which warm the caches, are not counted."""
    warm_up = max(1, runs // 10)
    return report(name, [timed(work) for _ in range(warm_up + runs)][warm_up:])


def alternate(runs, contenders):
    """Runs contenders in rotation, so drift in machine speed favours none. Each times itself."""
    rounds = [[attempt() for attempt in contenders.values()] for _ in range(1 + runs)][
        1:
    ]
    return [report(name, samples) for name, samples in zip(contenders, zip(*rounds))]


def note(name, figure):
    print(f"| **{name}** | | **{figure}** | |", flush=True)


def expect(got, wanted):
    if got != wanted:
        raise AssertionError(f"expected {wanted!r}, and got {got!r}")


def parse_and_head(parser, works):
    """Returns the options, whose `work` names the parts to run, and begins the table."""
    names = ", ".join(works)
    parser.add_argument("work", nargs="*", help=f"any of {names}; all by default")
    options = parser.parse_args()
    if unknown := set(options.work) - set(works):
        parser.error(f"unknown work: {', '.join(unknown)}; choose from {names}")
    options.work = options.work or list(works)
    print("| Work | Runs | p50 | p99 |\n|---|---|---|---|")
    return options
