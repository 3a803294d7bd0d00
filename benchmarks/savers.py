"""The speed and peak memory of each memory saver, alternating with the `full` recipe without any."""

from functools import partial

from alternate import Side, alternate, print_table
from workload import Workload

SAVERS = [
    "full train.activation_checkpointing=true",
    "full train.activation_offloading=true",
    "full optimizer.in_backward=true",
    "full optimizer.cpu_offload=true",
    "full optimizer.name=adamw-8bit",
    "full optimizer.name=adamw-4bit",
    "full optimizer.name=adamw-fp8",
    "full train.master_weights=false dtype=bf16",
    "full compile=true",
    "lora",
    "lora lora.quantize_base=true",
]


def main() -> None:
    parser = Workload.parser(__doc__)
    parser.add_argument(
        "--saver", action="append", help="a recipe and its overrides, in place of the usual list"
    )
    parser.add_argument("--at-once", type=int, default=4, help="how many savers are in memory beside `full`")
    arguments = parser.parse_args()
    work, savers = Workload.of(arguments), arguments.saver or SAVERS
    for start in range(0, len(savers), arguments.at_once):
        names = ["full", *savers[start : start + arguments.at_once]]
        sides: dict[str, Side] = {name: partial(work.hwqat, *name.split()) for name in names}
        print_table(alternate(sides, work.rounds, work.device), ["full"], work.device)


if __name__ == "__main__":
    main()
