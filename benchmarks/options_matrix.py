"""Writes conf/matrix/options.yaml: a few cases in which every pair of settings that can go together does."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable
from pathlib import Path

Row = frozenset[str]
FILE = Path(__file__).parents[1] / "conf/matrix/options.yaml"
HEADER = """\
# Fleet's switches, paired with each other and with accumulation, clipping, weight decay, tied weights and precision.
# Written by benchmarks/options_matrix.py. Combinations that docs/known-faults.md lists are left out.
cases:
"""
COMMON = "model=tiny_gpt device=virtual batch_size=12 steps=3 timing.enabled=false"
HYBRID, SEQUENCE = "strategy=hybrid world_size=4", "strategy=sequence_parallel world_size=4"
LAYOUTS = {
    f"{HYBRID} strategy.sharding=2 strategy.mp=2": "fleet sharding mp",
    f"{HYBRID} strategy.sharding=2 strategy.pp=2 strategy.micro_batches=3": "fleet sharding pp",
    f"{HYBRID} strategy.dp=2 strategy.pp=2 strategy.micro_batches=3": "fleet dp pp",
    f"{SEQUENCE} strategy.sharding=2": "fleet sharding sequence",
    f"{SEQUENCE} strategy.pp=2": "fleet sequence pp",
    f"{HYBRID} strategy.mp=2 strategy.pp=2": "fleet mp pp",
    "strategy=pipeline world_size=3 strategy.chunks=2 model.layers=4": "fleet pp chunks",
    "strategy=sharding strategy.stage=3": "stage",
}
"""Each with what it has for switches to act on."""
FP16, MAIN_GRAD = "precision=fp16", "strategy.main_grad=true"
SETTINGS = [
    ("accumulate=1", "accumulate=2"),
    ("optimizer.clip=null", "optimizer.clip=0.25"),
    ("optimizer.weight_decay=0", "optimizer.weight_decay=0.1"),
    ("+model.tied=false", "+model.tied=true"),
    ("precision=fp32", FP16, "precision=bf16 amp_level=O2"),
]


def on(name: str, value: str = "true") -> str:
    return f"strategy.fleet.{name}={value}"


FUSION, SPLIT, OVERLAP, DELAY = on("tensor_fusion"), on("split_param"), on("comm_overlap"), on("delay_scale_loss")
ASYNC, UNBATCHED = on("mp_async_allreduce"), on("use_batch_p2p_comm", "false")
TIED_STAGES = {"pp", "+model.tied=true"}
TIED_CLIPPED = {*TIED_STAGES, "optimizer.clip=0.25"}
SWITCHES: dict[str, Callable[[Row], bool]] = {
    MAIN_GRAD: lambda row: "fleet" in row,
    FUSION: lambda row: "sharding" in row and not row & {SPLIT, DELAY} and not row >= TIED_CLIPPED,
    SPLIT: lambda row: {"sharding", MAIN_GRAD} <= row and DELAY not in row and not row >= TIED_CLIPPED,
    OVERLAP: lambda row: (FUSION in row or (SPLIT in row and FP16 not in row)) and "pp" not in row,
    on("sharding_configs.release_gradients"): lambda row: SPLIT in row and "pp" not in row,
    on("sharding_comm_overlap"): lambda row: (
        {"sharding", "pp", MAIN_GRAD} <= row and not row & {DELAY, FUSION} and not row >= {*TIED_STAGES, SPLIT}
    ),
    on("dp_comm_overlap"): lambda row: {"dp", "pp", MAIN_GRAD} <= row and DELAY not in row,
    DELAY: lambda row: "pp" in row,
    on("pp_configs.release_gradients"): lambda row: "pp" in row and not row & {FUSION, SPLIT},
    UNBATCHED: lambda row: "pp" in row,
    on("overlap_p2p_comm"): lambda row: {"chunks", UNBATCHED} <= row,
    on("best_unbalanced_scheduler"): lambda row: "chunks" in row,
    ASYNC: lambda row: "mp" in row,
    on("mp_skip_c_identity"): lambda row: ASYNC in row,
    on("sp_async_reduce_scatter"): lambda row: "sequence" in row,
    "strategy.offload=true": lambda row: "stage" in row,
}
"""Each with the test of whether it takes effect in a row, and is allowed there."""


def candidate(rng: random.Random) -> Row:
    layout = rng.choice(list(LAYOUTS))
    row = {layout, *LAYOUTS[layout].split(), *map(rng.choice, SETTINGS), *(s for s in SWITCHES if rng.random() < 0.7)}
    while idle := [switch for switch in SWITCHES if switch in row and not SWITCHES[switch](frozenset(row))]:
        row.remove(rng.choice(idle))
    return frozenset(row)


def pairs(row: Row) -> set[frozenset[str]]:
    switches, settings = row & SWITCHES.keys(), row & set(itertools.chain(*SETTINGS))
    return {frozenset(pair) for pair in itertools.product(switches, switches | settings)}


def text() -> str:
    """Greedily: each case is the candidate that has the most pairs which no case has yet."""
    rng = random.Random(0)
    candidates = {row: pairs(row) for row in (candidate(rng) for _ in range(5000))}
    left, lines = set().union(*candidates.values()), []
    while left:
        best = max(candidates, key=lambda row: len(candidates[row] & left))
        left -= candidates[best]
        parts = [part for part in (*LAYOUTS, *itertools.chain(*SETTINGS), *SWITCHES) if part in best]
        lines.append(
            "  - >-\n" + "".join(f"    {part}\n" for part in (COMMON, parts[0], " ".join(parts[1:6]), *parts[6:]))
        )
    return HEADER + "".join(lines)


if __name__ == "__main__":
    FILE.write_text(text())
