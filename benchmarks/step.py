"""Time a w4a8 QAT step beside torchao's and beside plain fine-tuning, all at one dtype."""

from functools import partial

from alternate import Side, alternate, print_table
from workload import Workload


def main() -> None:
    parser = Workload.parser(__doc__)
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32", help="bf16 keeps fp32 weights")
    parser.add_argument(
        "--peers-keep-memory", action="store_true", help="give the peers hwqat's malloc settings"
    )
    parser.add_argument(
        "--init", choices=["rtn", "calibrated"], default="rtn", help="the latter learns scales too"
    )
    arguments = parser.parse_args()
    work, dtype = Workload.of(arguments), arguments.dtype
    sides: dict[str, Side] = {
        "plain fine-tuning": partial(work.peer, dtype, False, arguments.peers_keep_memory),
        "torchao QAT": partial(work.peer, dtype, True, arguments.peers_keep_memory),
        "hwqat qat": partial(work.hwqat, "qat", f"dtype={dtype}", f"quant.init={arguments.init}"),
    }
    print_table(alternate(sides, work.rounds, work.device), "torchao QAT", work.device)


if __name__ == "__main__":
    main()
