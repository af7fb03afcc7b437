"""A case: model, strategy, world size and device, with everything else that its config settles."""

from __future__ import annotations

import hashlib
import json
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from suite.redaction import concealed
from suite.trace.formats import HALF
from suite.trace.mesh import Mesh

OTHER_LAUNCHES = "reference_args", "resume_args", "miniature_args"
"""A script's arguments for launches whose numbers no baseline holds."""
ALL, MOST_STEPS = "all", 10_000_000
"""`steps=all`, and the count that stands for it until the script has ended."""
SCRIPT = "suite.programs.script.Script"
SHORT = 100
"""A run of more steps is a long one."""


def words(arguments: object) -> list[str]:
    """A script's arguments, which may be given as a list or as one line."""
    return list(map(str, arguments)) if isinstance(arguments, list) else shlex.split(str(arguments or ""))


@dataclass(frozen=True)
class Data:
    name: str
    root: str | None


@dataclass(frozen=True)
class Optimizer:
    name: str
    lr: float
    options: dict[str, Any]
    weight_decay: float
    clip: float | None
    warmup: int
    decay: float


@dataclass(frozen=True)
class Verify:
    steps: int | None
    reference: str
    resume: bool
    resume_world_size: int | None = None
    device: str = "shared"
    every: int | None = None
    evaluation: bool = True
    epochs: int = 3


@dataclass(frozen=True)
class Timing:
    enabled: bool
    threshold: float
    budget: float
    steps: int
    warmup: int
    concurrent: bool


@dataclass(frozen=True)
class Memory:
    threshold: float


@dataclass(frozen=True)
class Baselines:
    dir: str | None
    missing: str | None


@dataclass(frozen=True)
class Launcher:
    name: str
    host: str
    interface: str | None
    nodes: list[str]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The config keys whose shape is the same for every model and strategy."""

    world_size: int
    device: str
    precision: str
    steps: int
    seed: int
    batch_size: int
    accumulate: int
    recompute: bool
    loss_factor: float
    timeout: float
    python: str | None
    against: str | None
    against_python: str | None
    out: str | None
    data: Data
    optimizer: Optimizer
    verify: Verify
    timing: Timing
    memory: Memory
    baseline: Baselines
    launcher: Launcher
    compat: dict[str, bool]
    discard_writes: bool = True
    amp_level: str = "O1"
    accept: tuple[str, ...] = ()
    """The checks that may stay inconclusive."""


@dataclass(frozen=True)
class Component:
    """A model, strategy or fault: the class that its YAML file names, and that class's arguments."""

    name: str
    target: str
    options: dict[str, Any]


@dataclass(frozen=True)
class Plan:
    """How a model may be cut up. Entries are sublayer names, in which `*` matches anything."""

    stages: list[str] = field(default_factory=list)
    meshes: list[str] = field(default_factory=list)
    column: list[str] = field(default_factory=list)
    row: list[str] = field(default_factory=list)
    vocabulary: list[str] = field(default_factory=list)
    experts: list[str] = field(default_factory=list)
    divisible: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Tree:
    """One version of the code under test."""

    workdir: str
    root: str
    """The top of its repository, or `workdir` outside one."""
    conf: str
    models: str
    commit: str | None
    dirty: bool
    home: str | None = None
    """The top of the working tree, if this is a checkout of another version."""
    remote: str = ""
    """A digest of its main remote's address."""

    @property
    def top(self) -> Path:
        """Of the working tree, whichever version this is."""
        return Path(self.home or self.root)

    def workdir_in(self, root: Path) -> Path:
        return root / Path(self.workdir).relative_to(self.root)


@dataclass(frozen=True)
class Started:
    """What is known of the script that `model.command` starts, beside its options."""

    settings: dict[str, str | None]
    """Those options as a baseline matches on them."""
    devices: tuple[str, ...]
    """The accelerators that the command names."""
    prepared: str
    """A folder with what the command wrote first."""
    removed: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Case(Settings):
    model: Component
    strategy: Component
    fault: Component | None
    mesh: Mesh
    micro_batches: int = 1
    """How many a pipeline, or gradient merge, cuts each of the `accumulate` batches into."""
    plan: Plan
    environment: dict[str, str]
    """Variables that must be set before Paddle is imported."""
    tree: Tree
    overrides: list[str]
    """As the user would type them."""
    started: Started | None = None
    to_end: bool = False
    """`steps=all`. In a record, `steps` is then the most that any rank took."""

    @property
    def title(self) -> str:
        return f"{self.model.name} {self.strategy.name} x{self.world_size}"

    @property
    def built_in(self) -> bool:
        """Whether the model is one of the suite's own, which read and write no files."""
        return self.model.target.startswith("suite.models.")

    @property
    def is_script(self) -> bool:
        return self.model.target == SCRIPT

    @property
    def nodes(self) -> int:
        return 1 + len(self.launcher.nodes)

    @property
    def ranks_per_node(self) -> int:
        return self.world_size // self.nodes

    @property
    def most_ranks_per_node(self) -> int:
        """In any of its launches: it may resume on more ranks than it began with."""
        return max(self.world_size, self.verify.resume_world_size or 0) // self.nodes

    def devices_wanted(self, visible: int) -> int:
        """Of the accelerators that a node has: the ranks', then any that are the reference's own."""
        spare = self.mesh.shards if self.verify.device == "own" else 0
        return min(visible, self.most_ranks_per_node + spare)

    @property
    def passes(self) -> int:
        """Forward passes per rank and step."""
        return self.accumulate * self.micro_batches

    @property
    def verified_steps(self) -> int:
        return min(self.steps, self.verify.steps or self.steps)

    @property
    def is_long(self) -> bool:
        """Whether it is logged as it goes, stopped by a red check, and compared by its curve."""
        return self.to_end or self.steps > SHORT or ((self.verify.every or 1) > 1 and self.verified_steps < self.steps)

    @property
    def detailed_steps(self) -> int:
        """Those that are watched in full, and that a record lists. A resumed model may be compared with any step."""
        return self.verified_steps if self.is_long and not self.verify.resume else self.steps

    def first(self, steps: int) -> Case:
        """The case cut short."""
        return replace(self, steps=min(steps, self.steps), to_end=False, verify=replace(self.verify, every=None))

    @property
    def on_host(self) -> bool:
        """Whether the device is the host's own processor. A process that has touched any other cannot fork."""
        return self.device in ("cpu", "virtual")

    @property
    def forks(self) -> bool:
        """Whether ranks fork from the server, and do not go through `paddle.distributed.launch`."""
        return self.on_host and self.launcher.name != "launch" and not self.launcher.nodes

    @property
    def master_weights(self) -> bool:
        """Whether the model's weights are in half precision, and the optimizer updates float32 copies of them."""
        return self.amp_level == "O2" and self.precision in HALF

    @property
    def asks_for_comparison(self) -> bool:
        """Whether it cannot pass unless `drift` is decided."""
        return bool(self.against or self.against_python) or self.baseline.missing == "error"

    @property
    def resume_step(self) -> int:
        return self.steps // 2

    def numerics(self) -> dict[str, Any]:
        """The settings on which a baseline must match. A null one is left out, so a new key need not void any."""
        scalars = "world_size", "device", "precision", "seed", "batch_size", "accumulate", "loss_factor"
        mesh = {
            key: value for key, value in (self.mesh.axes | {"micro_batches": self.micro_batches}).items() if value > 1
        }
        plan = {key: value for key, value in asdict(self.plan).items() if value and self.mesh.splits_model}
        options = self.model.options | (self.started.settings if self.started else {})
        nested = {
            "model": {"name": self.model.name, **options, "plan": plan, **dict.fromkeys(OTHER_LAUNCHES)},
            "strategy": {"name": self.strategy.name, **self.strategy.options, **mesh},
            "data": self.data.name,
            "optimizer": asdict(self.optimizer),
            "steps": ALL if self.to_end else self.steps,
            "recompute": self.recompute or None,
            "amp_level": self.amp_level if self.master_weights else None,
            **{key: getattr(self, key) for key in scalars},
        }
        return dict(concealed({key: value for key, value in sorted(flatten(nested)) if value is not None}))


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested mappings as dotted keys."""
    for key, value in nested.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def fingerprint(value: Any) -> str:
    """A short, stable digest of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
