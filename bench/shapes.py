"""Shapes with many queries that fill no whole register block or tile, against the FMA peak."""

from __future__ import annotations

from . import targets
from .lib import command
from .lib.contest import Row
from .lib.problems import Shape
from .lib.results import results_table

ROWS = {
    "D=40": Row(Shape(2, 8, 8, 1024, 1024, 40).problem, targets.AWKWARD_SIZE),
    "D=72": Row(Shape(2, 8, 8, 729, 729, 72).problem, targets.AWKWARD_SIZE),
    "D=88": Row(Shape(2, 16, 16, 257, 257, 88).problem, targets.AWKWARD_SIZE),
    "keys=77": Row(Shape(2, 8, 8, 4096, 77, 64).problem, targets.AWKWARD_SIZE),
    "keys=77-D=40": Row(Shape(2, 8, 8, 4096, 77, 40).problem, targets.AWKWARD_SIZE),
    "keys=32": Row(Shape(2, 8, 8, 4096, 32, 64).problem, targets.AWKWARD_SIZE),
    "tokens=49": Row(Shape(256, 3, 3, 49, 49, 32).problem, targets.SHORT_SEQUENCES),
    "tokens=32": Row(Shape(64, 12, 12, 32, 32, 64).problem, targets.SHORT_SEQUENCES),
    "tokens=20": Row(Shape(128, 12, 12, 20, 20, 32).problem, targets.SHORT_SEQUENCES),
}


def main() -> None:
    parser = command.parser(__doc__, ROWS, seconds=2, peers=["torch", "ort", "openvino"])
    args = command.start(parser.parse_args())
    records = command.each(args.rows, lambda name: ROWS[name](name, args))
    command.report(args, records, results_table(records))


if __name__ == "__main__":
    main()
