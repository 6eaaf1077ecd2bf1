"""Run the benchmarks on whatever device is present, and keep their output in a log.

Each has a process of its own. This one never imports JAX, so it holds none of a GPU's memory.
"""

import argparse
import pkgutil
import subprocess
import sys
import time
from pathlib import Path

FOLDER = Path(__file__).parent
HELPERS = {"__init__", "__main__", "shared"}
MACHINE = "from benchmarks import shared; print(shared.machine())"


def run(arguments, show):
    """Show a Python process's output as it comes, and return whether it succeeded."""
    command = [sys.executable, "-u", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=FOLDER.parent, text=True, **pipes) as child:
        for line in child.stdout:
            show(line.rstrip("\n"))
    return child.returncode == 0


def main(arguments=None):
    known = sorted({module.name for module in pkgutil.iter_modules([FOLDER])} - HELPERS)
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(known)}")
    parser.add_argument("--log", type=Path, default="benchmarks.log", help="a file to append to")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"there is no benchmark {unknown[0]!r}. Choose from {', '.join(known)}")
    if not options.log.parent.is_dir():
        parser.error(f"there is no folder {options.log.parent} for --log")

    with options.log.open("a", encoding="utf-8") as log:

        def show(line):
            for stream in sys.stdout, log:
                print(line, file=stream, flush=True)

        show(f"# {time.strftime('%Y-%m-%d %H:%M %Z')}")
        if not run(["-c", MACHINE], show):
            raise SystemExit("JAX could not start, so nothing was run.")
        failed = []
        for name in options.names or known:
            show(f"\n## {name}")
            if not run(["-m", f"benchmarks.{name}"], show):
                failed.append(name)
        show(f"\nFailed: {', '.join(failed) or 'none'}.\n")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
