"""Recording a step's draws, and handing them to a process that is alone."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute

from suite.capture.draws import REDRAWN, DrawRecorder
from suite.devices import attention, generator
from suite.patches import Patches
from suite.reference.draws import UNEQUAL, DrawPlayer
from suite.schema.record import Effect
from suite.trace.mesh import Position
from suite.trace.steps import Draw, RankStep, Snapshot


def rank(draws, shard=0, **coordinates):
    return RankStep(0, Position(shard, coordinates), {}, draws=tuple(draws))


def played(ranks, action, shard=0):
    player = DrawPlayer()
    with Patches("test") as patches:
        player.install(patches)
        player.load(Snapshot(ranks, {}), shard)
        return action(), player.unload()


def recorded(action):
    notes = []
    recorder = DrawRecorder(notes.append)
    with Patches("test") as patches:
        recorder.install(patches)
        return action(), recorder.take(), notes


def mask_of(shape):
    return nn.functional.dropout(paddle.ones(shape), 0.5).numpy() != 0


@pytest.fixture(scope="module")
def step():
    layer, recurrent = nn.Linear(6, 6), nn.GRU(6, 6, 2, dropout=0.5)

    def block(x):
        return nn.functional.dropout(layer(nn.functional.dropout(x, 0.1, axis=[0, 1])), 0.3).square()

    def take(seed, **options):
        paddle.seed(seed)
        layer.clear_gradients()
        x = paddle.randn([4, 3, 6])[paddle.randperm(4)] * paddle.bernoulli(paddle.full([6], 0.5))
        x.stop_gradient = False
        x = nn.functional.dropout(x * 2, 0.2, inplace=True) + paddle.randint(0, 9, [6]).astype("float32")
        hidden = recompute(block, x * paddle.ones([1]).uniform_(), **options) if options else block(x)
        recurrent(hidden)[0].sum().backward()
        return layer.weight.grad.numpy().tobytes()

    return take


@pytest.mark.parametrize("options", [{}, {"use_reentrant": True}, {"use_reentrant": False}])
def test_recording_changes_no_bit_and_playing_gives_every_bit(step, options):
    gradient, draws, notes = recorded(lambda: step(1, **options))
    assert (gradient, notes) == (step(1, **options), [])
    assert played([rank(draws)], lambda: step(2, **options)) == (gradient, [])


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_recomputed_pass_gets_the_draws_of_the_first_even_where_the_run_drew_again(step, reentrant):
    wrong = {"use_reentrant": reentrant, "preserve_rng_state": False}
    gradient, draws, notes = recorded(lambda: step(1, **wrong))
    assert REDRAWN in notes
    expected, _ = played([rank(draws)], lambda: step(2, **wrong))
    right = recorded(lambda: step(1, use_reentrant=reentrant))[1]
    assert expected != gradient
    assert [draw for draw in draws if draw.kernel != "rnn"] == [draw for draw in right if draw.kernel != "rnn"]


def test_initialisers_are_left_out():
    assert recorded(lambda: nn.Linear(3, 3))[1] == ()


@pytest.mark.parametrize("seed", range(30))
def test_slices_stages_chunks_micro_batches_and_shards_join(seed):
    rng = np.random.default_rng(seed)
    shards, stages, chunks, micro, slices = rng.integers(1, 4, 5)
    shape = [shards * micro * 2, 6, 12, 5]
    layers = [(rng.random(shape) < 0.5, rng.choice([0, 1, 2])) for _ in range(stages * chunks)]

    def draws(shard, stage, part):
        for number in range(micro):
            for chunk in range(chunks):
                mask, axis = layers[chunk * stages + stage]
                own = np.split(mask, shards * micro)[shard * micro + number]
                yield Draw.of("dropout", np.split(own, slices, axis)[part] if axis else own, number, chunk)

    ranks = [rank(draws(d, p, m), d, pp=p, mp=m) for d, p, m in np.ndindex(shards, stages, slices)]
    masks, notes = played(ranks, lambda: [mask_of(shape) for _ in layers], shard=None)
    assert notes == []
    np.testing.assert_array_equal(masks, [mask for mask, _ in layers])

    masks, notes = played(ranks, lambda: [[mask_of([2, 6, 12, 5]) for _ in layers] for _ in range(micro)])
    assert notes == []
    np.testing.assert_array_equal(np.concatenate(masks, 1), [mask[: 2 * micro] for mask, _ in layers])


def test_sequence_slices_join_whether_or_not_the_whole_model_puts_the_sequence_first():
    mask = np.random.default_rng(0).random([6, 2, 5]) < 0.5
    ranks = [rank([Draw.of("dropout", part)], mp=number) for number, part in enumerate(np.split(mask, 2))]
    for whole in mask, mask.swapaxes(0, 1):
        served, notes = played(ranks, lambda whole=whole: mask_of(list(whole.shape)))
        assert (served.tolist(), notes) == (whole.tolist(), [])


def test_it_says_what_it_could_not_serve_and_who_disagreed():
    first, second = (Draw.of("dropout", np.arange(8).reshape(2, 4) % n == 0) for n in (2, 3))
    assert played([rank([first], mp=0), rank([second], mp=1)], lambda: mask_of([2, 4]))[1] == [UNEQUAL]
    (note,) = played([rank([first])], lambda: mask_of([3, 4]))[1]
    assert (note.effect, "dropout of shape [3, 4]" in note.text) == (Effect.UNVERIFIED, True)
    scalars = [Draw.of("uniform", np.float32([n / 4]), n, 0) for n in range(2)]
    assert "each micro-batch" in played([rank(scalars)], lambda: paddle.rand([1]))[1][0].text


def test_the_masks_of_fused_attention_are_joined_by_head():
    query = paddle.randn([2, 6, 4, 4])

    def attend(heads):
        x = query[:, :, heads]
        return paddle._C_ops.flash_attn(x, x, x, None, None, 0.5, True, False, False, "")[0].numpy()

    with Patches("test") as patches:
        attention.supply(patches)
        halves = [recorded(lambda heads=heads: attend(heads)) for heads in (slice(2), slice(2, 4))]
        ranks = [rank(draws, mp=number) for number, (_, draws, _) in enumerate(halves)]
        whole, notes = played(ranks, lambda: attend(slice(4)))
        assert not np.allclose(attend(slice(4)), whole, atol=0.1)
    np.testing.assert_allclose(whole, np.concatenate([output for output, _, _ in halves], 2), atol=1e-6)
    assert notes == []


def test_a_kernel_that_only_takes_a_seed_has_drawn_nothing():
    x, start = paddle.ones([1, 2, 1, 8]), generator.position()

    def attend():
        for _ in range(2):
            paddle._C_ops.flash_attn(x, x, x, None, None, 0.0, False, False, False, "")
        return generator.state()

    with Patches("test") as patches:
        patches.set(paddle._C_ops, "flash_attn", lambda *arguments: paddle.base.core.default_cpu_generator().random())
        moved, _, _ = recorded(attend)
        assert moved != start and generator.position() == start
        assert played([rank([])], attend)[0] == moved
    paddle.rand([1])
    assert generator.position() != start
