"""Runs a program with the swap-in, or checks the installed package."""

import argparse
import runpy
import sys
from pathlib import Path

import lanefold
from lanefold import _check, _report
from lanefold._library import ops


def run(script: Path, arguments: list[str], compare: bool) -> None:
    """Runs the script as Python would. The report comes however the script ends."""
    sys.argv = [str(script), *arguments]
    sys.path[0] = str(script.resolve().parent)
    lanefold.enable()
    if compare:
        ops._start_sampling()
    try:
        runpy.run_path(str(script), run_name="__main__")
    finally:
        lanefold.disable()
        sys.stdout.flush()
        print(_report.calls(lanefold.stats()), file=sys.stderr)
        if compare:
            print(_report.comparison(ops._take_samples()), file=sys.stderr)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m lanefold", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    runner = commands.add_parser(
        "run", help="run a program with the swap-in on, and count its calls"
    )
    runner.add_argument(
        "--compare", action="store_true", help="then time its most costly calls against stock torch"
    )
    runner.add_argument("script", type=Path)
    runner.add_argument("arguments", nargs=argparse.REMAINDER, help="for the script")
    commands.add_parser("check", help="test each device, and print what a bug report needs")
    args = parser.parse_args()

    if args.command == "check":
        return 0 if _check.check() else 1
    if not args.script.is_file():
        parser.error(f"there is no file {str(args.script)!r}")
    run(args.script, args.arguments, args.compare)
    return 0


if __name__ == "__main__":
    sys.exit(main())
