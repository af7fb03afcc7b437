"""A copy of the script, in a process that is alone. It is steered through the same taps that watch the ranks."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import numpy as np
import paddle

from suite.capture import borrowing, layers, taps
from suite.capture.holdings import Holdings, Pairs
from suite.capture.script import generators
from suite.capture.script.epochs import counters
from suite.capture.script.evaluations import EvaluationWatch, trains
from suite.capture.script.observations import holders
from suite.capture.script.outlets import Outlets
from suite.capture.script.steps import Cutter, Losses
from suite.capture.sublayers import SublayerTap
from suite.devices import generator
from suite.reference import draws
from suite.reference.script import alone, carried
from suite.reference.script.feeding import Feeding
from suite.reference.script.intakes import SourcePlayer
from suite.reference.script.protocol import (
    ARGUMENTS,
    Anchor,
    CannotRepeatError,
    Feed,
    Holding,
    Own,
    Received,
    Repeated,
    Shapes,
)
from suite.trace import count_sketch, spill, stream
from suite.trace.activations import Recording
from suite.trace.arrays import Array, Named, distance, norm
from suite.trace.channel import Channel
from suite.trace.digests import quick
from suite.trace.mesh import Position

SAME_INPUT = 1e-4
"""An input that the script computed may differ from the rank's by rounding. This only tells that from other data."""


class Copy(taps.TapListener):
    def __init__(self, channel: Channel, leave: Callable[[], NoReturn], watched: tuple[int, ...]) -> None:
        super().__init__()
        self._channel, self._leave = channel, leave
        self._holdings, self._cutter = Holdings(self.inventory), Cutter(self.inventory, self._close)
        self._feeding, self._losses = Feeding(self._fed, self.give_up, self._carry), Losses()
        self._sources = SourcePlayer(self._fed, lambda: self._result.altered, self._carry)
        self._carried = carried.Carried()
        self._evaluations = EvaluationWatch(self.inventory, self._take_evaluated, lambda: None)
        self._outlets = Outlets(self._evaluations)
        self._has_trained, self._steps = False, itertools.count()
        self._sublayers = SublayerTap(watched, self._recorded, self.inventory)
        self._next_step()

    def _next_step(self) -> None:
        self._feed: Feed | None = None
        self._anchor: Anchor | None = None
        self._result, self._started, self._pending = Repeated(), False, False
        self._forwards = self._backwards = 0
        self._has_carried = False
        self._told: Shapes | None = None
        self._sources.next_step()
        self._sublayers.start(next(self._steps))

    def _recorded(self, message: Any) -> None:
        if isinstance(message, Recording):
            self._result.recording = message
        self._send(None)  # a sign of life

    def run(self, script: Callable[[int], None]) -> NoReturn:
        """`script` is given the rank whose seeds it is to take."""
        installed = taps.install(self)
        draws.player()
        self._feeding.install(installed, self._load_draws)
        self._sources.install(installed)
        self._outlets.install(installed, installed)
        self._evaluations.install(installed)
        alone.install(installed.patches)
        script(self._fed().rank)
        self._cutter.close_if_updated()
        self.give_up(f"alone, the script ends before it has taken the run's steps. {ARGUMENTS}")

    def give_up(self, why: str | CannotRepeatError) -> NoReturn:
        self._conclude_if_last()
        self._send(CannotRepeatError(why) if isinstance(why, str) else why)
        self._leave()

    def _conclude_if_last(self) -> None:
        """After the run's last step, only its evaluation is repeated."""
        if self._feed and self._feed.last:
            self._outlets.flush()
            self._send(Repeated(evaluated=self._evaluations.take_step()))
            self._leave()

    def _send(self, message: Any) -> None:
        try:
            stream.send(self._channel, message)
        except EOFError:
            self._leave()

    def _receive(self) -> Any:
        try:
            return stream.receive(self._channel)
        except EOFError:  # the reference has all that it needs
            self._leave()

    def _receive_singly(self) -> Iterator[tuple[str, Array]]:
        try:
            yield from stream.receive_singly(self._channel)
        except EOFError:
            self._leave()

    def _show(self, kind: type[Own | Received], read: Callable[[], Iterable[tuple[str, Array]]]) -> None:
        """Gradients: the large ones as sketches, and then whole if they are asked for."""
        with borrowing.singly():
            self._send(kind({name: count_sketch.if_large(array) for name, array in read()}))
            if wanted := self._receive():
                with contextlib.suppress(EOFError):  # which the next message finds too
                    stream.send_singly(self._channel, ((name, array) for name, array in read() if name in wanted))

    def _fed(self) -> Feed:
        if self._feed is None:
            self._feed = self._receive()
            assert self._feed
            self._feeding.whole.sizes = self._feed.sizes or self._feeding.whole.sizes
            if self._has_trained or not self._feed.loaders:  # what is drawn before the first batch is only set-up
                self._load_draws()
        return self._feed

    def _load_draws(self) -> None:
        if drawn := self._fed().draws:
            draws.player().load(*drawn)

    def _carry(self) -> None:
        """As the step's first batch arrives, all that the script holds is from earlier steps."""
        if not self._has_carried:
            self._has_carried, self._sources.setting_up = True, False
            carried.write(self._fed().carried)
            self._result.carried = self._carried.read()

    def _shapes(self) -> Shapes:
        trained, shapes = self.inventory.trained(), {n: tuple(p.shape) for n, p in self.inventory.everything().items()}
        weights, others = ({n: shapes[n] for n in shapes if (n in trained) == kept} for kept in (True, False))
        return Shapes(weights, others, frozenset(self._large()), len(self.inventory.optimizers))

    def _anchored(self) -> Anchor:
        if self._anchor is None:
            self._fed()
            self._told = self._shapes()
            self._send(self._told)
            self._anchor = self._receive()
            assert self._anchor
            self._take_start(self._anchor)
            held = self.inventory.everything()
            self._feeding.whole.synchronised = {id(held[name]) for name in self._anchor.synchronised}
        return self._anchor

    def _large(self) -> layers.Parameters:
        held = self.inventory.everything()
        return {name: each for name, each in held.items() if 4 * math.prod(each.shape) >= spill.LARGE}

    def _take_start(self, anchor: Anchor) -> None:
        held = self.inventory.everything()
        layers.assign(held, anchor.start)
        if large := self._large():
            with borrowing.singly():
                self._send(Holding({name: quick(layers.array(each)) for name, each in large.items()}))
            for name, array in self._receive_singly():
                layers.assign(held, {name: array})

    @contextlib.contextmanager
    def forward(self, layer: Any, inputs: Any) -> Iterator[None]:
        self._send(None)  # a sign of life
        if paddle.is_grad_enabled():
            self._cutter.close_if_updated()
        self._outlets.tap_loggers()
        if trains(layer) and self._has_trained and self._fed():
            self._conclude_if_last()
        begins = paddle.is_grad_enabled() and not (self._forwards or self._backwards)
        if begins and self._anchor and self._told != self._shapes():
            self._anchor = None  # since its evaluation, the script has frozen, unfrozen or added layers
        if self.inventory.optimizers:
            again = self._anchor is not None and paddle.is_grad_enabled() and not (self._started and self._has_trained)
            anchor = self._anchored()
            self._started |= paddle.is_grad_enabled()
            if again or (trains(layer) and self._rewinds()):  # an earlier pass may have moved the run's tensors
                self._take_start(anchor)
        if trains(layer):
            self._carry()
        follows = trains(layer) and self._follow(inputs)
        before, whole = generator.state(), self._feeding.whole
        first = trains(layer) and self._forwards == 1
        joined = whole.forward(layer, self._fed().first_outputs) if first else contextlib.nullcontext()
        with self._evaluations.forward(layer, inputs), joined:
            yield
        self._result.doubt, whole.doubt = self._result.doubt or whole.doubt, ""
        self._result.drew |= trains(layer) and not follows and generator.state() != before

    def _take_evaluated(self, number: int) -> None:
        """The script has swapped in weights of its own, such as their average. The ranks' take their place."""
        if any(swapped := self._fed().evaluated):
            self._take_start(self._anchored())
            layers.assign(self.inventory.everything(), swapped[min(number, len(swapped) - 1)])
            self._started = False

    def _rewinds(self) -> bool:
        """Whether this pass begins another round of the step's batches. Only one round may move the buffers."""
        done = (self._forwards, len(self._fed().forwards)), (self._backwards, len(self._fed().unexchanged))
        rewinds = all(count and theirs and not count % theirs for count, theirs in done)
        self._result.rewound |= rewinds
        return rewinds

    def _follow(self, inputs: Any) -> bool:
        """Take up the rank's random state, and what it gave its model, if this pass is one of that rank's."""
        forwards, number = self._fed().forwards, self._forwards
        self._forwards += 1
        if not forwards:
            return False
        theirs = forwards[number % len(forwards)]
        if theirs.generators:
            generators.restore(theirs.generators)
        for held, wanted in zip(holders(inputs), theirs.inputs or (), strict=False):
            fits, joined = tuple(held.shape) == wanted.shape, bool(self._fed().sizes)
            repadded = not fits and joined and self._fed().batches
            if repadded or not (isinstance(held, paddle.Tensor) and held.stop_gradient):
                continue
            if distance(layers.array(held), wanted) > SAME_INPUT * norm(wanted):
                self._result.altered = True
                if fits and not joined:
                    layers.assign({"": held}, {"": wanted})
        return not self._fed().draws

    def scaled(self, scaler: Any, loss: paddle.Tensor) -> None:
        self._losses.unscaled = loss
        if scaler.is_enable():
            scaler._scale = paddle.full([1], self._fed().loss_scale, "float32")

    @contextlib.contextmanager
    def backward(self, roots: Any, seeded: bool) -> Iterator[None]:
        self._evaluations.backward()
        self._conclude_if_last()
        self._losses.backward(roots)
        self._result.counters = counters()
        yield
        unexchanged, number = self._fed().unexchanged, self._backwards
        self._has_trained, self._pending, self._backwards = True, True, number + 1
        if number >= len(unexchanged) - 1 or not unexchanged[number]:
            self._exchange()

    def _exchange(self) -> None:
        """So that what the script does next to its gradients, such as clipping them, it does to their mean."""
        trained, self._pending = self.inventory.trained(), False
        if self._anchored().alone:
            return
        self._show(Own, lambda: layers.each_gradient(trained))
        for name, mean in self._receive_singly():
            self._give(trained, {name: mean})

    def _give(self, trained: layers.Parameters, gradients: Named) -> None:
        for name in gradients.keys() & trained.keys():
            held = layers.gradient_of(trained[name])
            if held is None or not held._is_initialized():
                layers.give_gradients(trained, {name: gradients[name]}, {})
            elif held.is_selected_rows():
                trained[name].clear_gradient(False)
                layers.give_gradients(trained, {name: gradients[name]}, {name: layers.sparse_rows(gradients[name])})
            else:
                layers.overwrite(held, gradients[name])

    @contextlib.contextmanager
    def update(self, optimizer: Any, scaler: Any) -> Iterator[None]:
        with self._cutter.update(optimizer):
            if self._pending:
                self._exchange()
            anchor, trained = self._anchored(), self.inventory.trained(optimizer)
            masters = vars(optimizer).get("_master_weights") or {}
            layers.assign(trained, anchor.old)
            layers.assign({name: masters[p.name] for name, p in trained.items() if p.name in masters}, anchor.old)
            # Sharding gives an unused weight a gradient of zeros, and the optimizer then decays it.
            absent = [n for n in anchor.with_gradients & trained.keys() if layers.gradient_of(trained[n]) is None]
            self._give(trained, {name: np.zeros(trained[name].shape, np.float32) for name in absent})
            yield
            if anchor.gradients is not None:
                self._result.weights |= {key.name: array for key, array in layers.values(trained).items()}
                self._result.state |= self._holdings.state(optimizer).arrays

    @contextlib.contextmanager
    def receive(self, optimizer: Any, pairs: Pairs) -> Iterator[None]:
        anchor = self._anchored()
        if anchor.reports:
            self._show(Received, lambda: ((key.name, array) for key, array, _ in self._holdings.each_gradient(pairs)))
            self._swap(pairs, anchor.gradients or {})
        if "found_inf" in getattr(optimizer, "_auxiliary_vars", {}):
            optimizer._set_auxiliary_var("found_inf", self._fed().overflow)
        if anchor.gradients is None and isinstance(pairs, list):
            pairs.clear()  # the next step begins from the run's weights, so the optimizer's state would only take room
        with self._at_the_runs_rate(optimizer, anchor):
            yield

    def clipped(self, optimizer: Any, pairs: Pairs) -> None:
        """A norm that is summed in half precision depends on the order, so that clipping is compared by itself."""
        if given := self._anchored().clipped:
            self._result.clipped |= {key.name: array for key, array, _ in self._holdings.each_gradient(pairs)}
            self._swap(pairs, given)

    def _swap(self, pairs: Pairs, given: Named) -> None:
        """Put the run's gradients in place of these."""
        for tensor, gradient in pairs:
            values = given.get(self.inventory.name_of(tensor) or "")
            if values is not None and gradient is not None and not gradient.is_selected_rows():
                layers.overwrite(gradient, values)

    @contextlib.contextmanager
    def _at_the_runs_rate(self, optimizer: Any, anchor: Anchor) -> Iterator[None]:
        """A rate that grows with the number of ranks is ordinary practice."""
        if (name := self.inventory.optimizer_name(optimizer)) is None:
            yield
            return
        own, schedule = optimizer.get_lr(), optimizer._learning_rate
        self._result.rates[name] = float(own)
        if scheduled := hasattr(schedule, "last_epoch"):
            self._result.schedules[name] = schedule.last_epoch
        change = functools.partial(setattr, schedule, "last_lr") if scheduled else optimizer.set_lr
        if differs := anchor.rates.get(name, own) != own:
            change(anchor.rates[name])
        yield
        if differs:
            change(own)

    def _close(self) -> None:
        result, held = (
            self._result,
            self._holdings.values({n: p for n, p in self.inventory.tensors().items() if not layers.is_trained(p)}),
        )
        result.loss, result.rounds = self._losses.take(), self._feeding.take_rounds()
        if (feed := self._fed()).forwards and (result.altered or not feed.batches):
            result.rounds = self._backwards / max(len(feed.unexchanged), 1)
        result.doubt = result.doubt or self._sources.doubt
        result.buffers = {key.name: array for key, array in held.arrays.items()}
        by_shard = self._feeding.whole.of_first_shard
        result.of_first_shard = {name for name, each in self.inventory.tensors().items() if id(each) in by_shard}
        result.notes = draws.player().unload() if self._fed().draws else []
        self._sublayers.finish(self.inventory.named_networks, Position(), self._fed().loss_scale)
        self._outlets.flush()
        result.evaluated = self._evaluations.take_step()
        self._send(result)
        self._next_step()
