"""GAP's baselines, each against a plain float64 loop of the equation in its paper."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import needs_compiler
from torch import nn
from torch.testing import assert_close

import fewstep
from fewstep import heads
from fewstep.engine.mapper import Mapper
from fewstep.learners.batch import Batch

RATE, STEPS = 0.1, 5


def net(outputs=3):
    torch.manual_seed(0)
    body = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(16, 5), nn.Tanh()]
    return nn.Sequential(*body, *([nn.Linear(5, outputs)] if outputs else [])).double()


def task(seed=1, ways=3, size=4):
    generator, labels = torch.Generator().manual_seed(seed), torch.arange(ways).repeat(2)
    support, query = torch.randn(2, 2 * ways, 2, size, size, dtype=torch.float64, generator=generator)
    return fewstep.Episode(support, labels, query, labels)


def features(w, x, after=lambda layer, h: h):
    h = after("0", F.conv2d(x, w["0.weight"], w["0.bias"]))
    h = after("1", F.batch_norm(h, None, None, w["1.weight"], w["1.bias"], training=True)).tanh()
    return after("4", F.linear(h.flatten(1), w["4.weight"], w["4.bias"])).tanh()


def loss_of(w, x, y, after=lambda layer, h: h):
    return F.cross_entropy(after("6", F.linear(features(w, x, after), w["6.weight"], w["6.bias"])), y)


def slopes(loss, w, second_order=True):
    found = torch.autograd.grad(loss, list(w.values()), create_graph=second_order, retain_graph=True)
    return dict(zip(w, found, strict=True))


def disturbed(learner):
    """Off the start, where every method is MAML."""
    of_model = {id(weight) for weight in learner.model.parameters()}
    with torch.no_grad():
        for weight in learner.parameters():
            if id(weight) not in of_model:
                weight.add_(0.3 * torch.randn_like(weight))
    return learner


def build(preconditioner=None, outputs=3, **options):
    options |= {"preconditioner": preconditioner, "normalization": "transductive"}
    learner = disturbed(fewstep.MAML(net(outputs), steps=STEPS, lr=RATE, **options))
    return learner, dict(learner.model.named_parameters()), preconditioner and preconditioner.learned()


def loop(w, update, steps=STEPS, second_order=True):
    """The query loss after `steps` of `update(name, weight, gradient, step)`."""
    episode = task()
    for step in range(steps):
        gradients = slopes(loss_of(w, *episode[:2]), w, second_order)
        w = {name: update(name, w[name], gradients[name], step) for name in w}
    return loss_of(w, *episode[2:])


def assert_same(learner, expected, weights=None):
    loss, weights = learner.meta_loss(task()), list(weights or learner.parameters())
    assert_close(loss, expected)
    ours, theirs = (torch.autograd.grad(value, weights, materialize_grads=True) for value in (loss, expected))
    assert_close(ours, theirs)


def assert_tests_as(learner, expected, steps):
    episode = task()
    assert_close(F.cross_entropy(learner.adapt(*episode[:2], steps=steps)(episode.query_x), episode.query_y), expected)


@pytest.mark.parametrize("positive", [False, True])
def test_meta_sgd(positive):
    learner, w, p = build(fewstep.MetaSGD(positive=positive))
    rate = {n: RATE * (0.5 * (1 + (2 * v["scale"]).exp()).log() if positive else v["scale"]) for n, v in p.items()}
    assert_same(learner, loop(w, lambda name, weight, g, _: weight - rate[name] * g))


@pytest.mark.parametrize("outputs", [False, True])
def test_meta_curvature_is_a_kronecker_product(outputs):
    learner, w, p = build(fewstep.MetaCurvature(outputs=outputs))

    def update(name, weight, g, _):
        if g.ndim == 1:
            return weight - RATE * p[name]["scale"] * g
        full = torch.kron(p[name]["outputs"] if outputs else torch.eye(len(g)).double(), p[name]["inputs"])
        full = torch.kron(full, p[name]["taps"]) if g.ndim == 4 else full
        return weight - RATE * (full @ g.flatten()).view_as(g)

    assert_same(learner, loop(w, update))


def t_net(w, p, masks):
    """The net with T after each layer. W is whatever makes T W the model's weight."""
    ts, episode = {layer: p[f"{layer}.weight"]["t"] for layer in "046"}, task()

    def after(layer, h):
        return torch.einsum("oi,bi...->bo...", ts[layer], h) if layer in ts else h

    w = {n: torch.linalg.solve(ts[n[0]], v.reshape(len(v), -1)).view_as(v) if n[0] in ts else v for n, v in w.items()}
    for _ in range(STEPS):
        g = slopes(loss_of(w, *episode[:2], after), w)
        w = {n: v - RATE * (g[n].movedim(0, -1) * masks.get(n[0], 1)).movedim(-1, 0) for n, v in w.items()}
    return loss_of(w, *episode[2:], after)


def test_t_net_is_a_net_with_transformations():
    learner, w, p = build(fewstep.TNet())
    assert len(list(learner.preconditioner.parameters())) == 3
    assert_same(learner, t_net(w, p, {}))


def test_mt_net_draws_one_mask_for_a_task_and_tests_with_the_mean():
    learner, w, p = build(fewstep.MTNet())
    logits, masks = {layer: p[f"{layer}.weight"]["logits"] for layer in "046"}, {}
    torch.manual_seed(5)
    for layer, zeta in logits.items():
        uniform = torch.rand_like(zeta)
        soft = torch.sigmoid(zeta + uniform.log() - (1 - uniform).log())
        masks[layer] = soft + (soft.round() - soft).detach()
    assert 0 < sum(mask.sum() for mask in masks.values()) < 12
    torch.manual_seed(5)
    assert_same(learner, t_net(w, p, masks))
    assert_tests_as(learner, t_net(w, p, {layer: zeta.sigmoid() for layer, zeta in logits.items()}), STEPS)


@pytest.mark.parametrize("rates", [False, True])
def test_sparse_maml_passes_the_meta_gradient_straight_through(rates):
    learner, w, p = build(fewstep.SparseMAML(rates=rates), first_order=True)
    p["6.weight"]["m"].data[0] = -1
    masks = {n: (v["m"].relu() if rates else v["m"] > 0).detach().double().requires_grad_() for n, v in p.items()}
    expected = loop(w, lambda name, weight, g, _: weight - RATE * masks[name] * g, second_order=False)
    ours = torch.autograd.grad(learner.meta_loss(task()), [*w.values(), *(v["m"] for v in p.values())])
    assert_close(ours, torch.autograd.grad(expected, [*w.values(), *masks.values()]))


def test_pamela_skips_back_and_reuses_its_last_step():
    learner, w, p = build(fewstep.PAMELA(STEPS))
    path = {}

    def update(name, weight, g, step):
        path[name, step] = weight
        new = weight - RATE * (g.movedim(0, -1) * p[name]["scales"][min(step, 4)]).movedim(-1, 0)
        if step not in (2, 4, 6):
            return new
        share = p[name]["skips"][0 if step == 2 else 1]
        return (1 - share) * new + share * path[name, step - 2]

    assert_same(learner, loop(w, update))
    assert_tests_as(learner, loop(w, update, steps=8), 8)


def test_modgrad_redoes_a_trial_step():
    learner, w, p = build(fewstep.ModGrad(7), adapted=["0.weight", "4.weight"])
    episode = task()

    def stepped(w, g, v):
        new = dict(w)
        for name, mlp in p.items():
            left, right = (
                F.linear(F.linear(v, mlp[f"{s}_in"].T, mlp[f"{s}_in_bias"]).relu(), mlp[f"{s}_out"].T)
                + mlp[f"{s}_out_bias"]
                for s in "uw"
            )
            new[name] = w[name] - RATE * torch.outer(left, right).relu().view_as(g[name]) * g[name]
        return new

    for _ in range(STEPS):
        g, v = slopes(loss_of(w, *episode[:2]), w), torch.zeros(7, dtype=torch.float64, requires_grad=True)
        (slope,) = torch.autograd.grad(loss_of(stepped(w, g, v), *episode[:2]), v, create_graph=True)
        assert slope.norm() > 1e-4
        w = stepped(w, g, -slope)
    assert_same(learner, loss_of(w, *episode[2:]))


@pytest.mark.parametrize("where", ["1", "4.bias"])
def test_cavia_steps_on_a_context(where):
    learner, w, p = build(fewstep.CAVIA(6), adapted=where)
    episode, context = task(), torch.zeros(6, dtype=torch.float64, requires_grad=True)

    def loss(context, x, y):
        def after(layer, h):
            if layer == where == "1":  # a scale and a shift for each channel
                scale, shift, gamma, beta = (
                    v.view(-1, 1, 1)
                    for v in (p["1.weight"]["a"] @ context, p["1.bias"]["a"] @ context, w["1.weight"], w["1.bias"])
                )
                return h + scale * (h - beta) / gamma + shift
            return h + F.linear(context, p[where]["a"]) if layer == "4" and where == "4.bias" else h  # more inputs

        return loss_of(w, x, y, after)

    for _ in range(STEPS):
        context = context - RATE * torch.autograd.grad(loss(context, *episode[:2]), context, create_graph=True)[0]
    assert_same(learner, loss(context, *episode[2:]))


@pytest.mark.parametrize(("iteration", "weights"), [(0, [1 / 3] * 3), (5, [1 / 6, 1 / 6, 2 / 3]), (20, [0, 0, 1])])
def test_maml_plus_plus(iteration, weights):
    learner = disturbed(fewstep.MAMLPlusPlus(net(), steps=3, lr=RATE, anneal=10, normalization="transductive"))
    fewstep.Trainer(learner, [task()], batch_size=1, engine="plain").fit(iteration + 1)
    w, p = dict(learner.model.named_parameters()), learner.preconditioner.learned()
    norms = dict(zip(["1.weight", "1.bias"], learner.norms, strict=True))

    def update(name, weight, g, step):
        step = min(step, 2)
        return norms[name][step] + 0 * weight if name in norms else weight - RATE * p[name]["rates"][step] * g

    assert_same(learner, sum(weight * loop(w, update, steps) for steps, weight in enumerate(weights, 1)))
    assert_tests_as(learner, loop(w, update, steps=5), 5)


@pytest.mark.parametrize(("adapted", "head_moves"), [("6", True), ("!6", False)], ids=["anil", "boil"])
def test_anil_and_boil(adapted, head_moves):
    learner, w, _ = build(adapted=adapted)
    assert_same(learner, loop(w, lambda name, weight, g, _: weight - RATE * g * ((name[0] == "6") == head_moves)))


def by_svd(g, diagonal):
    u, sigma, vh = torch.linalg.svd(g.reshape(len(g), -1), full_matrices=False)
    return (u * (diagonal * sigma) @ vh).view_as(g)


def by_rows(g, diagonal):
    return (diagonal[:, None] * g.reshape(len(g), -1)).view_as(g)


@pytest.mark.parametrize("start", ["zero", "prototypes"])
@pytest.mark.parametrize("scaled", [None, by_rows, by_svd])
def test_heads_that_start_anew(start, scaled):
    first_order = start == "zero"
    preconditioner = {None: None, by_rows: fewstep.ApproximateGAP(), by_svd: fewstep.GAP(tau=1e-9)}[scaled]
    head = "zero" if first_order else heads.Prototypes()
    learner, w, p = build(preconditioner, outputs=None, head=head, first_order=first_order)
    assert list(p or ()) == (["0.weight", "4.weight"] if scaled else [])
    x, y = task()[:2]
    means = torch.stack([features(w, x)[y == label].mean(0) for label in range(3)])
    scale = 0 if first_order else learner.head.log_scale.exp()
    layer = {"6.weight": 2 * scale * means, "6.bias": -scale * means.square().sum(1)}

    def update(name, weight, g, _):
        moves = scaled and name in p and g.any()
        return weight - RATE * (scaled(g, F.softplus(p[name]["m"], beta=2)) if moves else g)

    copies = {name: weight.clone() for name, weight in w.items()}  # the inner gradient does not see the means
    assert_same(learner, loop(copies | layer, update, second_order=not first_order))
    for ways in (2, 6):
        assert learner.adapt(*task(ways=ways)[:2])(x).shape == (6, ways)


def test_a_head_that_starts_anew_names_mistakes():
    with pytest.raises(fewstep.FewstepError, match="head must be None, 'zero' or"):
        fewstep.MAML(net(), head="prototypes")
    x, y = task()[:2]
    with pytest.raises(fewstep.FewstepError, match="Number each task's classes afresh"):
        fewstep.MAML(net(None), head="zero").meta_loss(fewstep.Episode(x, 2 * y, x, 2 * y))
    with pytest.raises(fewstep.FewstepError, match="cannot do regression"):
        fewstep.MAML(net(None), F.mse_loss, head=heads.Prototypes()).adapt(x, y.double())


@pytest.mark.parametrize("kind", [fewstep.MetaCurvature, fewstep.TNet, fewstep.ModGrad, fewstep.CAVIA])
def test_a_matrix_too_large_to_learn_is_refused(kind):
    with pytest.raises(fewstep.FewstepError, match=r"cannot act on 'weight'.*the limit is"):
        fewstep.MAML(nn.Linear(200, 20_000, device="meta"), preconditioner=kind(), preconditioned="weight")


def test_a_ridge_mixture_weighs_experts_by_their_marginal_likelihood():
    torch.manual_seed(0)
    head = heads.RidgeMixture(6, experts=4, rank=2, penalty=0.3).double()
    head.log_exponents.data = torch.tensor([5 / 2, 1 / 2], dtype=torch.float64).log()  # those of five examples
    x, y, q = torch.randn(5, 6).double(), torch.randn(5, 1).double(), torch.randn(3, 6).double()
    evidence, predictions = [], []
    for a in head.projections:  # a Gaussian process, with its scale integrated out
        kernel = x @ a @ a.T @ x.T + head.log_penalty.exp() * torch.eye(5)
        evidence.append((y.T @ kernel.inverse() @ y).squeeze() ** (-5 / 2) / kernel.det().sqrt())
        predictions.append(q @ a @ a.T @ x.T @ kernel.inverse() @ y)
    assert_close(head(x, y, q), sum(e * each for e, each in zip(evidence, predictions, strict=True)) / sum(evidence))
    assert head(x, 0 * y, q).eq(0).all()


def conv_net(outputs=3):
    torch.manual_seed(0)
    block = [nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*block, *([nn.Linear(16, outputs)] if outputs else [])).double()


# Those that keep something from step to step, or reach beyond one weight.
WITH_STATE = {
    "mt-net": lambda: fewstep.MAML(conv_net(), steps=2, lr=RATE, preconditioner=fewstep.MTNet()),
    "pamela": lambda: fewstep.MAML(conv_net(), steps=3, lr=RATE, preconditioner=fewstep.PAMELA(3)),
    "modgrad": lambda: fewstep.MAML(conv_net(), steps=2, lr=RATE, preconditioner=fewstep.ModGrad(5)),
    "maml++": lambda: fewstep.MAMLPlusPlus(conv_net(), steps=2, lr=RATE, anneal=2),
    "zero": lambda: fewstep.MAML(conv_net(None), steps=2, lr=RATE, head="zero", first_order=True),
    "prototypes": lambda: fewstep.MAML(conv_net(None), steps=2, head=heads.Prototypes(), preconditioner=fewstep.GAP()),
}


@needs_compiler
@pytest.mark.parametrize("name", WITH_STATE)
def test_step_by_step_and_in_fast_evaluation(name):
    plain, tasks = disturbed(WITH_STATE[name]()), [task(seed, size=5) for seed in range(4)]
    fast = copy.deepcopy(plain)
    for learner, engine in ((plain, "plain"), (fast, "compiled")):
        torch.manual_seed(0)
        fewstep.Trainer(learner, tasks, batch_size=2, optimizer="sgd", lr=0.1, engine=engine).fit(2)
    assert_close(fast.state_dict(), plain.state_dict())
    mapper = Mapper(plain)
    assert_close(*(plain.predict_each(tasks[:2], [0, 3], Batch(2, mapper=each)) for each in (mapper, None)))
    assert mapper.failure is None
