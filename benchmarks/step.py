"""Time hwqat's training steps beside torchao's QAT and plain fine-tuning, each peer at its best dtype."""

from functools import partial
from pathlib import Path

import limits
from alternate import Side, alternate, device_name, print_table
from plot import plot
from workload import Workload

from hwqat.backend.discovery import select

PLAIN, TORCHAO, LIMIT = "plain fine-tuning", "torchao QAT", "matmul"
SIDES = ["plain", "torchao", "full", "qat", "qat quant.backward=int8"]
# A step takes as long after a brief calibration as after a whole one.
STARTS = {"rtn": ["quant.init=rtn"], "calibrated": ["quant.init=calibrated", "quant.calibration_tokens=1024"]}


def main() -> None:
    parser = Workload.parser(__doc__)
    parser.add_argument(
        "--side", action="append", help=f"a peer, or a recipe and its overrides. Default: {', '.join(SIDES)}"
    )
    parser.add_argument("--dtype", choices=["auto", "fp32", "bf16"], default="auto", help="for all sides")
    parser.add_argument(
        "--peers-keep-memory", action="store_true", help="give the peers hwqat's malloc settings"
    )
    parser.add_argument("--init", choices=STARTS, default="calibrated", help="the latter learns scales too")
    parser.add_argument("--plot", type=Path, default=Path("outputs/step.svg"))
    arguments = parser.parse_args()
    work, dtype, keep = Workload.of(arguments), arguments.dtype, arguments.peers_keep_memory
    dtypes = select(work.device).capabilities.fast_dtypes if dtype == "auto" else (dtype,)

    sides: dict[str, Side] = {}
    for side in arguments.side or SIDES:
        recipe, *overrides = side.split()
        if recipe == "plain":
            sides |= {f"{PLAIN}, {one}": partial(work.peer, one, False, keep) for one in dtypes}
        elif recipe == "torchao":  # where bf16 is fast, it is at its fastest with bf16 weights
            best = "bf16 weights" if "bf16" in dtypes else "fp32"
            sides[f"{TORCHAO}, {best}"] = partial(work.peer, best, True, keep)
        else:
            init = STARTS[arguments.init] * recipe.startswith("qat")
            sides[f"hwqat {side}"] = partial(work.hwqat, recipe, f"dtype={dtype}", *init, *overrides)
    flop = {name: work.flop(all_weights="lora" not in name) for name in sides}

    timings = alternate(
        sides | {LIMIT: partial(limits.multiplying, dtype, work.device)}, work.rounds, work.device
    )
    rate = limits.MATMUL_FLOP / timings.pop(LIMIT).seconds
    fastest_first = sorted(timings, key=lambda name: timings[name].seconds)
    peers = (
        next((name for name in fastest_first if name.startswith(peer)), None) for peer in (PLAIN, TORCHAO)
    )
    against = list(filter(None, peers)) or [next(iter(timings))]
    shares = {name: f"{flop[name] / timing.seconds / rate:.0%}" for name, timing in timings.items()}
    print_table(timings, against, work.device, {f"share of {rate / 1e9:,.0f} GFLOP/s": shares})
    title = (
        f"A step of {Path(work.model).name} on {work.rows} x {work.length} tokens; {device_name(work.device)}"
    )
    plot(arguments.plot, title, timings, work.rows * work.length)


if __name__ == "__main__":
    main()
