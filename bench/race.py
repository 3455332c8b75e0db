"""Race fastattn against the installed peers and the hardware's limits on eleven workloads."""

from __future__ import annotations

import argparse
import functools
import json
import statistics
from pathlib import Path

from .lib import command
from .lib.contest import Row
from .lib.problems import HALVES, TOLERANCE, WORKLOADS
from .lib.results import results_table
from .targets import MEAN_LEAD, target_for


def workload_row(
    name: str, dtype: str = "float32", cache: str | None = None, layout: str = "HLD"
) -> Row:
    shape, target = WORKLOADS[name], target_for(name, dtype, cache, layout)
    problem = functools.partial(shape.problem, dtype, cache, layout)
    if target.relative is None:
        return Row(problem, target)
    return Row(problem, target, shape.problem, "float32" if layout == "HLD" else "HLD")


def _race(args: argparse.Namespace) -> command.Record:
    variant = (args.dtype, args.cache, args.layout)
    records = command.each(args.rows, lambda name: workload_row(name, *variant)(name, args))
    leads = [record["lead"] for record in records if record["lead"]]
    mean, summary = None, ""
    if leads:
        mean = statistics.geometric_mean(leads)
        summary = f"Geometric mean of the lead over the fastest peer: {mean:.2f}x"
        if len(leads) == len(WORKLOADS) and variant == ("float32", None, "HLD"):
            summary += f" (target {MEAN_LEAD}x {'met' if mean >= MEAN_LEAD else 'MISSED'})"
    inputs = f"{args.dtype}{f' on a {args.cache} cache' if args.cache else ''}, {args.layout}"
    blocks = (f"Inputs: {inputs}", results_table(records), summary)
    return command.report(args, records, *blocks, inputs=inputs, mean_lead=mean)


def _saved_run(text: str) -> command.Record:
    try:
        run = json.loads(Path(text).read_text())
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {text}: {error}") from error
    if not isinstance(run, dict) or not run.get("mean_lead"):
        raise argparse.ArgumentTypeError(f"{text} must be the --json of a race with peers")
    return run


def main() -> None:
    peers = ("torch", "ort", "openvino", "numpy")
    parser = command.parser(__doc__, WORKLOADS, seconds=4, peers=peers, other_peers=["flex"])
    add = parser.add_argument
    add("--layout", choices=["HLD", "LHD"], default="HLD")
    add("--dtype", choices=list(TOLERANCE), default="float32")
    add("--cache", choices=HALVES, help="the type of K and V, under float32 queries")
    add("--chart", type=command.output_file, metavar="FILE", help="draw a .png or .svg chart")
    about = "measure nothing, and chart these saved runs side by side"
    add("--load", nargs="+", type=_saved_run, metavar="JSON", help=about)
    args = command.start(parser.parse_args())
    if args.cache and args.dtype != "float32":
        parser.error(f"--cache needs float32 queries, not --dtype {args.dtype}")
    if args.load and not args.chart:
        parser.error("--load needs --chart")
    if args.chart:
        if args.chart.suffix not in (".png", ".svg"):
            parser.error(f"--chart must end in .png or .svg, not {args.chart}")
        if not (args.peers or args.load):
            parser.error("--chart needs a peer to compare with")
        command.require("matplotlib")
    runs = args.load or [_race(args)]
    if args.chart:
        from .lib.chart import draw

        draw(runs, args.chart)


if __name__ == "__main__":
    main()
