"""What a run leaves behind: measurements only, never whole tensors, and no judgement."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from suite.schema.case import Case, fingerprint
from suite.schema.course import Course, Shortening
from suite.schema.evaluation import Evaluation, Printed
from suite.schema.habits import Conduct
from suite.schema.migrations import FORMAT
from suite.trace.mesh import Position
from suite.trace.site import Site

BEFORE_TRAINING = -1
"""The step number of what is measured before step 0."""
AFTERWARDS = " after the last step"
"""Ends the label of what a script did then."""


@dataclass(frozen=True)
class Method:
    """How the reference repeats a step."""

    mode: Literal["per_shard", "global_batch", "none"] = "per_shard"
    dropout: bool = True
    """False where the reference could not draw the ranks' masks, so that both run without."""
    perturbs: bool = True
    """Whether the model can also be trained freely, to see how far rounding alone moves it."""
    draws: Literal["reseeded", "recorded"] = "reseeded"
    """How it comes by the ranks' random numbers: it seeds each pass as they do, or is given what they drew."""
    collates_alike: bool = False
    """A script's ranks draw the same random numbers while they collate, so that their batches can be joined."""

    @property
    def perturbed_in_step(self) -> bool:
        """They need each step's draws, so they train in the reference's process, in step with the run."""
        return self.perturbs and self.draws == "recorded"


@dataclass(frozen=True)
class Arithmetic:
    """How the ranks' arithmetic differs from the reference's. The limits follow from it."""

    same: bool = True
    """They do the same operations in the same order."""
    wire: str | None = None
    """The precision in which gradients travel, if narrower than their own."""
    float32_scalars: bool = False
    """A static program keeps every constant, such as one over the number of ranks, in float32."""
    widened: str | None = None
    """The precision that a script is made to use wherever it asks for a narrower one."""
    unbiased_variance: bool = False
    """The ranks' batch norm keeps an unbiased running variance, as cuDNN's does. Known under verify.device=cpu."""


@dataclass(frozen=True)
class Traits:
    """What a program does, and so which checks apply to it."""

    shared_buffers: bool = False
    evaluates: bool = False
    script: bool = False
    """It reads its own data, and its exchange of gradients is its own doing, which `reduction` checks by itself."""
    shims_on_offer: bool = False
    """It is given every shim that it might need, and its record names only those that it called."""
    batch_size: int | None = None
    """Set where the model brings its own data, in batches of its own."""


@dataclass(frozen=True)
class Setup:
    """What inspecting a case settles, before any rank starts."""

    reference: Method = Method()
    arithmetic: Arithmetic = Arithmetic()
    traits: Traits = Traits()
    shims: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """What the program has that was not run."""
    shortening: Shortening | None = None
    """Set in a script's miniature."""


class Effect(enum.Enum):
    """What a note does to the checks that it names."""

    NOT_APPLICABLE = "does not apply"
    """There is nothing for them to judge, so they are skipped."""
    UNVERIFIED = "unverified"
    """They apply, and from the note's step on a difference is no proof of a fault, nor agreement of none."""
    REMARK = "remark"
    """They are judged as usual. If one fails, this is the cause. A remark that names no check is for the report."""


Cause = Literal["", "unjoined"]
"""What a later stage of the job can answer: batches that cannot be joined, by a launch whose ranks collate alike."""


@dataclass(frozen=True)
class Note:
    """Something that a rank or the reference noticed."""

    effect: Effect
    text: str
    checks: tuple[str, ...] = ()
    step: int = field(default=0, compare=False)
    """From which it holds. Of equal notes, the first is kept."""
    log: str = field(default="", compare=False)
    """The last output of the process that it tells of."""
    cause: Cause = ""

    @property
    def why(self) -> str:
        return f"from step {self.step} on, {self.text}" if self.step else self.text


@dataclass(frozen=True)
class Build:
    """A Paddle installation, and the machine that it sees."""

    paddle: str
    python: str
    processor: str
    cores: int
    gpus: tuple[str, ...] = ()
    visible: tuple[str, ...] = ()
    """What `CUDA_VISIBLE_DEVICES` calls each of them."""
    accelerators: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The same for every other kind of device, by its name."""

    def devices(self, device: str) -> tuple[str, ...]:
        return self.visible if device == "gpu" else self.accelerators.get(device, ())

    def hardware(self, device: str) -> str:
        host = f"{self.processor}, {self.cores} cores"
        return self.gpus[0] if device == "gpu" else host if device == "cpu" else f"{device} on {host}"


@dataclass(frozen=True)
class Step:
    """One step on one rank."""

    step: int
    seconds: float
    phases: dict[str, float]
    loss: float | None
    terms: int
    samples: tuple[int, ...] | None
    """Positions in the stream of samples; None where the suite does not supply the data."""
    inputs: str
    """A digest of what the model was fed."""
    peak: int
    """Most bytes used so far: of an accelerator, or on CPU of the process."""
    held: int
    """Bytes still allocated at the end of the step."""
    queued: float = 0.0
    """Seconds for which the rank was ready to run and had no core."""
    own: float | None = None
    """Seconds of its own work, without waiting for other ranks, where that can be told."""
    overflow: bool = False
    """The loss scaler skipped the update."""
    non_finite: tuple[tuple[str, str], ...] = ()
    metrics: dict[str, float] = field(default_factory=dict)
    started: float | None = None
    """By the rank's wall clock, in seconds since 1970."""
    data_set: str = ""
    """For a script, a fingerprint of the data set that `samples` are indices of."""


@dataclass(frozen=True)
class Rank:
    position: Position = Position()
    steps: list[Step] = field(default_factory=list)
    finished: bool = False
    course: Course = field(default_factory=Course)
    late: int = 0
    """How many steps of a long run it took after those."""
    later: list[Step] = field(default_factory=list)
    """A few of them, evenly spaced, and the first that went wrong. Memory is zero where it was not measured."""
    conduct: Conduct = field(default_factory=Conduct)

    @property
    def taken(self) -> int:
        return len(self.steps) + self.late


@dataclass(frozen=True)
class Failure:
    """Why a launch ended early."""

    kind: Literal["crashed", "hung", "left", "killed", "starved", "unsupported", "stopped", "skipped", "overdue"]
    """`killed` is the whole command, from outside. `starved` is a process for which the machine had no room.
    `stopped` is a long run in which a check had failed. `skipped` is a rank that left out an update, and `overdue` a
    miniature that has used up its time."""
    role: str
    rank: int | None
    message: str
    log: str = ""
    tensor: str | None = None

    @property
    def is_regression(self) -> bool:
        """Not where the machine, or one of the suite's own processes, is what broke."""
        return self.role == "rank" and self.kind not in ("killed", "starved", "stopped")


@dataclass(frozen=True)
class Comparison:
    """How far a tensor on the worst rank lies from the reference's. Distances and norms are L2."""

    check: str
    step: int | None
    rank: int | None
    kind: str
    tensor: str | None
    distance: float
    norm: float
    size: int = 1
    parts: float = 0.0
    """The summed norms of the terms that were added up: rounding scales with them, not with their sum."""
    rounding: float = 0.0
    """How far the reference moves when only its rounding differs: in float64, say, or clipped a hair differently."""
    noise: float | None = None
    """Set where the true value is zero: the distance within which it is only noise."""
    hint: str = ""
    precision: str | None = None
    """That of the arithmetic behind it, where a script chooses another than the case's."""
    wire: str | None = None
    """That in which a script exchanges its gradients, if it is narrower."""

    def relative_to(self, scale: float) -> float:
        if self.distance == 0:
            return 0.0
        relative = self.distance / scale if scale else math.inf
        return math.inf if math.isnan(relative) else relative


@dataclass(frozen=True)
class Wider:
    """A launch in a wider precision, made where rounding in the case's own could hide a fault."""

    precision: str = "fp64"
    comparisons: list[Comparison] = field(default_factory=list)
    obstacle: Note | None = None
    """Why, from its step on, that launch settles nothing."""


@dataclass(frozen=True)
class Divergence:
    """Ranks that should hold the same bits, grouped by the bits that they do hold, largest group first."""

    step: int
    kind: str
    tensor: str
    groups: tuple[tuple[int, ...], ...]
    since: int | None = None
    """The step after the one at which they were last compared, where that is not this one."""


@dataclass(frozen=True)
class Rewrite:
    """What an option did to a static program: how many of `what` it holds without and with it."""

    option: str
    what: str
    without: int
    within: int


class Summary(NamedTuple):
    step: int
    norm: float
    first: float
    second: float
    """With `first`, two fixed random projections, each of about the norm's size."""
    envelope: float
    """The relative distance to which a perturbed run strayed."""


class Scatter(NamedTuple):
    """One number at one step, over several launches of the same code."""

    step: int
    mean: float
    deviation: float


@dataclass(frozen=True)
class TrainingCurve:
    """A long run from its first step to its last, in a size that does not depend on how many there are."""

    steps: int
    width: int
    """Of a block of steps."""
    losses: list[float]
    """Each block's mean."""
    digests: list[str]
    """Of every loss up to each block's end."""
    series: dict[str, list[Scatter]]
    """The loss, the learning rates, and what a script evaluates, logs and saves: means over a few wide windows."""
    spread: dict[str, list[Scatter]] = field(default_factory=dict)
    """The same over its perturbed runs, if they were made."""
    digest: str = ""
    held: dict[str, Summary] = field(default_factory=dict)
    """With `digest`, of the weights and buffers at the end, unless the last step was a detailed one."""


Strays = dict[str, dict[int, float]]
"""By label and step, how far a perturbed run lay from the plain one."""


@dataclass(frozen=True)
class Trace:
    """All that `drift` compares."""

    digests: list[str] = field(default_factory=list)
    losses: dict[int, list[float]] = field(default_factory=dict)
    loss_envelope: list[float] = field(default_factory=list)
    summaries: dict[str, list[Summary]] = field(default_factory=dict)
    """By kind and tensor, as in `gradient conv1.bias`."""
    inputs: dict[int, list[str]] = field(default_factory=dict)
    """By rank and step, a short digest of the data."""
    hashing: str = "whole"
    """How the digests were made, such as with large tensors `folded` first. Only those made alike are compared."""
    masks: Literal["seeded", "recorded", "off"] = "seeded"
    """Of dropout: any that there are follow from the seed, the ranks' were handed on, or it was off where they are."""
    unwatched: list[str] = field(default_factory=list)
    """The kinds that nobody looked for. That it has no summary of one says nothing about the run."""
    curve: TrainingCurve | None = None
    """Of a long run, for which all the rest covers only the first steps."""
    printed: list[Printed] = field(default_factory=list)
    noise: Strays | None = None
    """Of those tensors of a script whose limits rounding alone may exceed, if that was measured."""


@dataclass(frozen=True)
class Launched:
    """One timed launch: its median step time, and the part of that spent queueing for a core."""

    seconds: float
    queued: float = 0.0


@dataclass(frozen=True)
class Timed:
    """Evidence from launches that were only timed."""

    launches: list[Launched] = field(default_factory=list)
    ratios: list[float] = field(default_factory=list)
    """This version's step time over the other's, one per pair of launches."""
    against: str | None = None
    """The other version's commit."""
    recent: list[float] = field(default_factory=list)
    """Step times of earlier runs of this case on this hardware."""
    cases: int = 1
    """How many cases share the sweep's allowance for false alarms."""
    accepted: float = 1.0
    """A slowdown that a baseline file in this change states."""
    spared: bool = False
    """No launch was made, since the verified steps leave it nothing to decide."""
    problem: str = ""


@dataclass(frozen=True)
class Resumed:
    """A launch restarted from the checkpoint written before `step`."""

    step: int
    differences: list[tuple[int, int, str, str]] = field(default_factory=list)
    """Step, rank, kind and tensor, at the first step that differs from the unbroken run."""
    failure: Failure | None = None
    on_loading: bool = False
    """Only what it loaded was compared, as for a script that does not save again."""
    until: int | None = None
    """The step before which a script saved again."""
    values: dict[str, str] = field(default_factory=dict)
    """For each number in that save that differs, both values."""
    in_miniature: bool = False


@dataclass(frozen=True)
class Diagnosis:
    """What repeating the first red step showed, with every sublayer watched."""

    step: int
    layer: str | None
    site: Site
    against: str | None = None
    """The name of the baseline, if it explains `drift`."""


@dataclass(frozen=True)
class Absence:
    """Why a case has no baseline."""

    why: str = "there is no baseline"
    new: bool = False
    """The other version lacks the case, so no baseline is owed."""

    @classmethod
    def in_other(cls, cause: object) -> Absence:
        return cls(f"the case is new: in the other version, {cause}", new=True)


@dataclass(frozen=True)
class Record:
    case: Case
    build: Build
    setup: Setup
    settings: dict[str, Any]
    """What a baseline must match."""
    ranks: list[Rank]
    failure: Failure | None = None
    comparisons: list[Comparison] = field(default_factory=list)
    compared_steps: int = 0
    divergences: list[Divergence] = field(default_factory=list)
    replicated: int = 0
    """How many times a tensor's digest was compared between ranks."""
    notes: list[Note] = field(default_factory=list)
    patches: dict[str, list[str]] = field(default_factory=dict)
    """What the ranks had replaced or wrapped in Paddle, by purpose: a shim's name, or `capture`."""
    rewrites: list[Rewrite] = field(default_factory=list)
    trace: Trace = Trace()
    single_losses: list[float] = field(default_factory=list)
    """Mean losses of one free-running process."""
    resumed: Resumed | None = None
    wider: Wider = Wider()
    lighter_by: int = 0
    """As in a baseline."""
    repeatable: bool | None = None
    """Whether a second launch of the same code gave the same numbers, if one was made."""
    spread: dict[str, list[Scatter]] = field(default_factory=dict)
    """If it did not, how the launches scattered: by series, as in `loss 0` or `gradient`."""
    other_limits: dict[str, Any] | None = None
    """The policy that was agreed before this change, by config key: the other version's, or a new baseline file's."""
    own_limits: dict[str, Any] = field(default_factory=dict)
    """Where the case's own policy is looser than the one that holds, which is in `case`."""
    typed: tuple[str, ...] = ()
    """The keys of the policy that were typed on the command line, and so are not the change's doing."""
    absence: Absence = Absence()
    """Why there was no baseline, if there was none."""
    other_absence: Absence | None = None
    """Why the other version was not compared with, if that was asked for."""
    stopped: str = ""
    """Why the case cannot pass, whatever the checks found: its job was cut short."""
    written: list[str] = field(default_factory=list)
    """The files that the verified launch wrote or removed."""
    deleted: list[str] = field(default_factory=list)
    """Those that it removed."""
    reruns: list[list[Rank]] = field(default_factory=list)
    """Launches made to confirm a straggler."""
    timed: Timed = Timed()
    streamed: int = 0
    """Bytes that the reference received."""
    diagnosis: Diagnosis | None = None
    evaluations: list[Evaluation] = field(default_factory=list)
    miniature: Record | None = None
    """Of a script's launch with short data sets. Its case has as many steps as that took."""
    format: int = FORMAT

    @property
    def key(self) -> str:
        return fingerprint(self.settings)

    @property
    def hardware(self) -> str:
        return self.build.hardware(self.case.device)

    def noted(self, effect: Effect, check: str) -> Note | None:
        """The earliest such note."""
        found = (note for note in self.notes if note.effect is effect and check in note.checks)
        return min(found, key=lambda note: note.step, default=None)

    def with_notes(self, *notes: Note) -> Record:
        return replace(self, notes=[*self.notes, *notes])

    def leaders(self) -> dict[int, int]:
        """By shard, the first rank that reads it."""
        found: dict[int, int] = {}
        for number, rank in enumerate(self.ranks):
            found.setdefault(rank.position.shard, number)
        return found

    def by_step(self) -> list[list[Step]]:
        """The steps that every rank reported, each as a list by rank."""
        return [list(steps) for steps in zip(*(rank.steps for rank in self.ranks), strict=False)]

    def mean_losses(self) -> list[float]:
        """The loss of the global batch at each step."""
        means = []
        for steps in self.by_step():
            scored = [(step.loss, step.terms) for step in steps if step.loss is not None]
            if terms := sum(count for _, count in scored):
                means.append(sum(loss * count for loss, count in scored) / terms)
        return means

    def step_times(self) -> list[float]:
        """A step lasts as long as its slowest rank."""
        return [max(step.seconds for step in steps) for steps in self.by_step()]

    def fastest_step(self) -> float:
        """Not step 0, which lacks what a script does between steps, unless it is the only one."""
        times = self.step_times()
        return min(times[1:] or times)

    def peak_memory(self) -> int:
        return max((step.peak for rank in self.ranks for step in [*rank.steps, *rank.later]), default=0)
