"""The speed and peak memory of each memory saver, alternating with the same run without it."""

from collections.abc import Mapping
from functools import partial

from alternate import Side, alternate, print_table
from workload import Workload

SAVERS = [
    "full train.activation_checkpointing=true",
    # Gradients take the place of activations, so they make the peak only where those are few.
    "full train.activation_checkpointing=true optimizer.in_backward=true",
    "full optimizer.in_backward=true",
    "full train.activation_offloading=true",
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
        timings = alternate(sides, work.rounds, work.device)
        estimates = {name: work.estimated_bytes(*name.split()) for name in names}
        peaks = {name: timing.peak_bytes for name, timing in timings.items()}
        columns = {"saves GB": _savings(peaks), "should save GB": _savings(estimates)}
        print_table(timings, ["full"], work.device, columns)


def _savings(sizes: Mapping[str, float | None]) -> dict[str, str]:
    """Each against the side that lacks only its last override, or else against `full`."""
    bases = {name: sizes.get(name.rpartition(" ")[0], sizes["full"]) for name in sizes}
    return {
        name: f"{(base - size) / 1e9:.2f}" if size and (base := bases[name]) else "unknown"
        for name, size in sizes.items()
    }


if __name__ == "__main__":
    main()
