"""An update, repeated a few weights at a time, beside the optimizer's own."""

import copy
import gc
import weakref

import numpy as np
import paddle
import pytest
from paddle import nn

from suite.capture import layers, recipes
from suite.reference import updates

CLIPS = {
    "none": lambda: None,
    "global norm": lambda: nn.ClipGradByGlobalNorm(0.01),
    "norm": lambda: nn.ClipGradByNorm(0.01),
    "value": lambda: nn.ClipGradByValue(0.001),
}
KINDS = [
    "SGD",
    "Momentum",
    "Adam",
    "AdamW",
    "Adamax",
    "Adagrad",
    "Adadelta",
    "RMSProp",
    "Lamb",
    "NAdam",
    "RAdam",
    "ASGD",
]


@pytest.fixture(autouse=True, params=[1, 200, 2**20], ids=["singly", "some", "all"])
def portion(request, monkeypatch):
    monkeypatch.setattr(updates, "PORTION", request.param)


def network(sparse=False):
    paddle.seed(0)
    unclipped = paddle.ParamAttr(need_clip=False, learning_rate=0.5)
    net = nn.Sequential(nn.Embedding(9, 4, sparse=sparse), nn.Linear(4, 5, bias_attr=unclipped), nn.Linear(5, 3))
    net.unused = net.create_parameter([2])
    return net


def assert_followed(net, kind, **options):
    options = {"learning_rate": 0.1, "parameters": net.parameters()} | options
    optimizer, named = getattr(paddle.optimizer, kind)(**options), layers.parameters(net)
    for step in range(3):
        net(paddle.to_tensor([step, 7, 7, 2])).square().mean().backward()
        old = {name: each.numpy() for name, each in named.items()}
        recipe = copy.deepcopy(recipes.write(optimizer, ((), options), named))
        weights, state = updates.follow(recipe, old, layers.state(optimizer, named), layers.gradients(named))
        optimizer.step()
        optimizer.clear_grad()
        np.testing.assert_equal(weights, {name: each.numpy() for name, each in named.items()})
        np.testing.assert_equal(list(state.items()), list(layers.state(optimizer, named).items()))


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_bit_is_the_optimizers_own(kind, clip):
    assert_followed(network(), kind, grad_clip=CLIPS[clip]())


@pytest.mark.parametrize("kind", KINDS)
def test_each_group_is_clipped_by_its_own_norm_before_it_decays(kind):
    net = network()
    groups = [
        {"params": net[2].parameters(), "grad_clip": nn.ClipGradByGlobalNorm(0.02), "weight_decay": 0.3},
        {"params": [net.unused, *net[0].parameters()], "grad_clip": None, "learning_rate": 0.5},
        {"params": net[1].parameters()},
    ]
    decay = {"lamb_weight_decay" if kind == "Lamb" else "weight_decay": 0.1}
    assert_followed(net, kind, parameters=groups, grad_clip=CLIPS["global norm"](), **decay)


@pytest.mark.parametrize("clip", ["none", "global norm"])
@pytest.mark.parametrize("kind", ["SGD", "Momentum"])
def test_a_sparse_gradient_is_followed_through_clipping(kind, clip):
    assert_followed(network(sparse=True), kind, grad_clip=CLIPS[clip]())


def test_callbacks_are_answered_for_each_weight():
    net = network()
    decayed = {net[1].weight.name, net[2].weight.name}
    assert_followed(net, "AdamW", weight_decay=0.5, apply_decay_param_fun=lambda name: name in decayed)


@pytest.mark.parametrize("share", [["0.weight"], ["1.bias"], ["1.weight", "2.bias"], []])
def test_a_node_clips_its_share_by_the_norm_of_all(share):
    net, clip, told = network(), CLIPS["global norm"](), []
    named = layers.parameters(net)
    net(paddle.to_tensor([1, 7])).square().mean().backward()
    recipe = recipes.of(paddle.optimizer.SGD(1.0, net.parameters()), {"grad_clip": clip}, named)
    old, gradients = {name: np.zeros(each.shape, "f") for name, each in named.items()}, layers.gradients(named)
    squares = {name: np.square(each).sum() for name, each in gradients.items() if named[name].need_clip}

    def elsewhere(square):
        told.append(square)
        return sum(squares.values()) - square

    whole = updates.follow(recipe, old, {}, gradients)[0]
    part = updates.follow(recipe, {name: old[name] for name in share}, {}, gradients, elsewhere=elsewhere)[0]
    assert (list(part), told) == (share, [pytest.approx(sum(squares.get(name, 0) for name in share))])
    for name in share:
        np.testing.assert_allclose(part[name], whole[name], rtol=1e-5)


def test_earlier_portions_are_freed_without_a_garbage_collection(monkeypatch):
    resume, seen, most = updates._resume, [], []

    def counted(optimizer, old, named):
        most.append(sum(each() is not None for each in seen))
        seen.extend(map(weakref.ref, named.values()))
        resume(optimizer, old, named)

    monkeypatch.setattr(updates, "_resume", counted)
    gc.disable()
    try:
        assert_followed(network(), "Adam")
    finally:
        gc.enable()
    assert set(most) == {0}
