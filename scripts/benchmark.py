"""Time every public entry point against the fastest peer library, and print Markdown tables."""

import argparse
import warnings
from contextlib import closing
from importlib import import_module

import torch
from timing import describe_machine
from workloads import SECTIONS, select_rows

import torch_hbmap as hb


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--only", default="", help="a regular expression for 'job, input'")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="deepinv|pyproximal|pylops|pywt|sigpy|skimage")
    warnings.simplefilter("ignore", hb.ConvergenceWarning)  # each row measures its own accuracy
    # Freeing a large block raises glibc's mmap threshold, so do that before any job is timed.
    torch.empty(31 << 20, dtype=torch.uint8)
    print(describe_machine())
    for section in options.sections or SECTIONS:
        print(f"\n## {section.capitalize()}\n")
        columns = None
        for name, create_workload in select_rows(section, options.only):
            with closing(create_workload()) as workload:
                cells = {"Job, input": name} | import_module(f"rows.{section}").measure_row(
                    workload
                )
            if columns is None:
                columns = list(cells)
                print(f"| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|")
            print(f"| {' | '.join(cells.get(key, '') for key in columns)} |", flush=True)


if __name__ == "__main__":
    main()
