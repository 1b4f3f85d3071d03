"""The InnerRule interface, and ALFA, L2F and MeTAL against plain float64 loops."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches_plain, classification, distance, finite_differences, meta_gradient, regression
from torch import nn
from torch.testing import assert_close
from worlds import small_tasks

import fewstep
from fewstep import heads, rl
from fewstep.engine.engine import Engine
from fewstep.engine.mapper import Mapper
from fewstep.engine.predictions import CHUNK_TASKS
from fewstep.learners.batch import Batch
from fewstep.rl.inner import Agent

pytestmark = pytest.mark.usefixtures("float64")

RATE, STEPS = 0.1, 2


def build(rule, classifying=False, steps=STEPS, lr=RATE, **options):
    """A learner whose rule is off its starting point, and an episode for it."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3 if classifying else 1))
    learner = fewstep.MAML(model, F.cross_entropy if classifying else F.mse_loss, steps, lr, rule=rule, **options)
    for weight in rule.parameters() if rule else ():
        weight.data += 0.3 * torch.randn_like(weight)
    return learner, classification((3,)) if classifying else regression()


def forward(w, x):
    return (x @ w[0].T + w[1]).tanh() @ w[2].T + w[3]


def slopes(loss, w):
    return torch.autograd.grad(loss, w, create_graph=True)


def mlp(layers, x):
    return layers[2].weight @ (layers[0].weight @ x + layers[0].bias).clamp(min=0) + layers[2].bias


def means(tensors):
    return torch.stack([tensor.sum() / tensor.numel() for tensor in tensors])


def alfa(rule, w, loss, x, y, query_x, steps):
    for step in range(steps):
        g, k = slopes(loss(forward(w, x), y), w), min(step, STEPS - 1)
        out = mlp(rule.generator, means([*w, *g]).tanh())
        w = [
            (1 - out[4 + i] * RATE * rule.decays[k, i]) * w[i] - out[i] * RATE * rule.rates[k, i] * g[i]
            for i in range(4)
        ]
    return w


def l2f(rule, w, loss, x, y, query_x, steps):
    gamma = 1 / (1 + (-mlp(rule.attenuator, means(slopes(loss(forward(w, x), y), w)))).exp())
    w = [gamma[i] * w[i] for i in range(4)]
    for _ in range(steps):
        w = [v - RATE * g for v, g in zip(w, slopes(loss(forward(w, x), y), w), strict=True)]
    return w


def learned_loss(net, rows):
    rows = torch.stack([torch.stack(row) for row in rows])
    rows = (rows - rows.mean()) / (rows.var(correction=0) + 1e-5).sqrt()
    c = net.gates * mlp(net.adapter, rows.mean(0))
    first, second = (1 + c[0]) * net.hidden.weight + c[1], (1 + c[2]) * net.output.weight + c[3]
    return (second @ (first @ rows.T).clamp(min=0)).mean()


def metal(rule, w, loss, x, y, query_x, steps):
    targets = y if y.is_floating_point() else F.one_hot(y).double()
    for step in range(steps):
        out, k, m = forward(w, x), min(step, STEPS - 1), means(w)
        total = loss(out, y)
        rows = [(total, *m, o, t) for o, t in zip(out.flatten(), targets.flatten(), strict=True)]
        total = total + learned_loss(rule.support_losses[k], rows)
        if rule.transductive:
            rows = [(*m, o, -(q.softmax(0) * q.softmax(0).log()).sum()) for q in forward(w, query_x) for o in q]
            total = total + learned_loss(rule.query_losses[k], rows)
        w = [v - RATE * g for v, g in zip(w, slopes(total, w), strict=True)]
    return w


class Adam(fewstep.InnerRule):
    """Its state is nested, holds an integer and None, and comes back with its keys in another order."""

    def build(self, weights):
        self.decay = nn.Parameter(torch.full((self.training_steps,), 0.5))

    def init(self, weights, task):
        moments = {name: (torch.zeros_like(weight), torch.ones_like(weight)) for name, weight in weights.items()}
        return weights, {"moments": moments, "count": torch.tensor(0), "unused": None}

    def update(self, weights, state, task, step):
        decay, moments = self.decay[min(step, self.training_steps - 1)], state["moments"]
        for name, g in task.gradients(weights).items():
            moments[name] = mean, square = decay * moments[name][0] + g, 0.9 * moments[name][1] + g * g
            weights[name] = weights[name] - task.lr * mean / square.sqrt() / (1 + state["count"])
        return weights, {"unused": None, "count": state["count"] + 1, "moments": moments}


def adam(rule, w, loss, x, y, query_x, steps):
    mean, square = [0] * 4, [1] * 4
    for step in range(steps):
        g = slopes(loss(forward(w, x), y), w)
        mean = [rule.decay[min(step, STEPS - 1)] * mean[i] + g[i] for i in range(4)]
        square = [0.9 * square[i] + g[i] ** 2 for i in range(4)]
        w = [w[i] - RATE * mean[i] / square[i].sqrt() / (1 + step) for i in range(4)]
    return w


RULES = {
    "alfa": (fewstep.ALFA, alfa),
    "l2f": (fewstep.L2F, l2f),
    "metal": (fewstep.MeTAL, metal),
    "metal, transductive": (lambda: fewstep.MeTAL(transductive=True), metal),
    "adam": (Adam, adam),
}


@pytest.mark.parametrize("classifying", [False, True])
@pytest.mark.parametrize("name", RULES)
def test_against_a_plain_loop(name, classifying):
    make, loop = RULES[name]
    learner, episode = build(make(), classifying)
    x, y, query_x, query_y = episode

    def outputs(steps, unlabelled):
        return forward(
            loop(learner.rule, list(learner.model.parameters()), learner.loss, x, y, unlabelled, steps), query_x
        )

    ours, expected = learner.meta_loss(episode), learner.loss(outputs(STEPS, query_x), query_y)
    assert_close(ours, expected)
    assert_close(*(torch.autograd.grad(value, list(learner.parameters())) for value in (ours, expected)))
    assert_close(learner.predict_queries(episode, [0, 3]), [outputs(0, query_x), outputs(3, query_x)])
    assert_close(learner.adapt(x, y, steps=3)(query_x), outputs(3, x))  # the support set stands in for the queries


@pytest.mark.parametrize("name", RULES)
def test_step_by_step_and_in_fast_evaluation(name, graphs, monkeypatch):
    monkeypatch.setattr("fewstep.engine.program.UNROLLED_STEPS", 0)
    learner, episode = build(RULES[name][0](), True, steps=1 if "metal" in name else 2, adapted="!0.bias")
    episodes, engine = [episode, classification((3,))], Engine(learner, "compiled")
    assert_matches_plain(engine, learner, episodes)
    assert len(graphs) >= 3
    mapper = Mapper(learner)
    assert_close(*(learner.predict_each(episodes, [1], Batch(2, mapper=each)) for each in (mapper, None)))
    assert mapper.failure is None


@pytest.mark.parametrize("transductive", [False, True])
def test_only_a_transductive_rule_reads_the_queries(transductive):
    learner, episode = build(fewstep.MeTAL(transductive=transductive), classifying=True)
    others = episode._replace(query_x=torch.cat([episode.query_x[:1], 5 + episode.query_x[1:]]))
    (first,), (second,) = (learner.predict_queries(each, [None]) for each in (episode, others))
    assert first[0].equal(second[0]) != transductive == learner.transductive
    assert learner.predict_queries(episode._replace(query_y=episode.query_y.flip(0)), [None])[0].equal(first)


@pytest.mark.parametrize("options", [{"preconditioned": "0"}, {"head": heads.Prototypes()}])
def test_the_weights_that_a_rule_leaves_take_plain_steps(options):
    """L2F computes its weights from the others, and the inner gradients must not follow that."""
    learner, episode = build(fewstep.L2F(), classifying=True, **options)
    assert_close(learner.meta_loss(episode), F.cross_entropy(learner.adapt(*episode[:2])(episode[2]), episode[3]))
    directions = torch.randn(3, len(gradient := meta_gradient(learner, episode)))
    assert distance(directions @ gradient, finite_differences(learner, episode, directions)) < 1e-6


def test_a_first_order_learner_still_trains_a_learned_loss():
    learner, episode = build(fewstep.MeTAL(), steps=1, first_order=True)
    adapted = learner.adapt(*episode[:2]).model.requires_grad_()
    F.mse_loss(adapted(episode.query_x), episode.query_y).backward()
    of_model, first_order = torch.cat([w.grad.flatten() for w in adapted.parameters()]), meta_gradient(learner, episode)
    learner.first_order = False  # after one step, the rule's own gradient has no second-order part
    assert_close(first_order, torch.cat([of_model, meta_gradient(learner, episode)[len(of_model) :]]))
    assert first_order[len(of_model) :].any()


def rule_of(update, init=lambda weights, task: (weights, {})):
    methods = {"init": lambda _, *given: init(*given), "update": lambda _, w, state, task, step: update(w, state, task)}
    return type("Mine", (fewstep.InnerRule,), methods)()


def test_a_loss_may_penalise_gradients_in_testing_as_in_training():
    def update(weights, state, task):
        def penalised(w):
            return task.loss(w) + sum(g.square().sum() for g in task.gradients(w).values())

        return task.descend(weights, task.gradients(weights, penalised)), state

    learner, (x, y, query_x, query_y) = build(rule_of(update), steps=1)
    w = list(learner.model.parameters())
    loss = F.mse_loss(forward(w, x), y)
    g = slopes(loss + sum(each.square().sum() for each in slopes(loss, w)), w)
    expected = forward([w[i] - RATE * g[i] for i in range(4)], query_x)
    assert_close(learner.adapt(x, y)(query_x), expected)
    assert_close(learner.meta_loss((x, y, query_x, query_y)), F.mse_loss(expected, query_y))


def test_alfas_rates_stop_growing_with_the_gradient():
    learner, (x, y, *_) = build(fewstep.ALFA(), steps=1)
    near, far = (learner.adapt(x, y + offset).model[2].bias for offset in (1e6, 1e9))
    assert_close(far / near, torch.tensor([1000.0]), rtol=1e-3, atol=0)


def test_an_unused_weight_has_a_gradient_of_zero():
    model = nn.Linear(3, 1)
    model.unused = nn.Parameter(torch.ones(2))
    adapted = fewstep.MAML(model, F.mse_loss, 1, RATE, rule=fewstep.ALFA()).adapt(*regression()[:2])
    assert_close(adapted.model.unused, torch.full((2,), 1 - RATE * 5e-4))


class OnSelf(fewstep.InnerRule):
    """Keeps a task's state on itself, against the advice."""

    def init(self, weights, task):
        self.first = task.gradients(weights)
        return weights, {}

    def update(self, weights, state, task, step):
        return task.descend(weights, self.first), state


def in_state():
    return rule_of(lambda w, first, task: (task.descend(w, first), first), lambda w, task: (w, task.gradients(w)))


def test_state_on_self_is_not_shared_between_tasks(graphs):
    (hidden, _), (declared, _) = build(OnSelf()), build(in_state())
    tasks = [regression() for _ in range(CHUNK_TASKS)]
    assert fewstep.evaluate(hidden, tasks).mean == pytest.approx(fewstep.evaluate(declared, tasks, engine="plain").mean)
    fewstep.Trainer(hidden, tasks, 2).fit(2)
    fewstep.Trainer(declared, tasks, 2, engine="plain").fit(2)
    assert_close(hidden.state_dict(), declared.state_dict())


def policy_learner(tasks, rule, lr=RATE):
    torch.manual_seed(0)
    network = tasks.network(width=6)
    return fewstep.MAML(network.double(), network.loss, 2, lr, rule=rule)


def test_state_on_self_is_not_shared_between_environments():
    tasks = small_tasks()
    drawn = [tasks.sample("train", index) for index in range(2)]
    *_, together = Agent(policy_learner(tasks, OnSelf()), tasks, "auto").walk(drawn, 2)
    *_, alone = Agent(policy_learner(tasks, in_state()), tasks, "auto").walk(drawn[:1], 2)
    assert_close(together.weights[0], alone.weights[0])


def test_a_policy_trains_with_a_rule_and_a_learned_rate():
    tasks, rate = small_tasks(), nn.Parameter(torch.tensor(RATE))
    learner = policy_learner(tasks, fewstep.ALFA(), rate)
    rl.Trainer(learner, tasks, 2, preconditioner_lr=1e-4).step()
    assert 0 < abs(rate.item() - RATE) <= 1e-4  # Adam moves it, and the natural gradient does not
    assert learner.rule.rates.ne(1).all()


def zeros(weights, task):
    return weights, {"v": torch.zeros(2)}


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (rule_of(lambda w, s, task: w), "Mine.update must return a pair"),
        (rule_of(lambda w, s, task: ({"0.weight": w["0.weight"]}, s)), "left out the weight '0.bias'"),
        (rule_of(lambda w, s, task: (w | {"x": w["0.bias"]}, s)), "added the weight 'x'"),
        (rule_of(lambda w, s, task: (w | {"0.bias": w["0.bias"][:1]}, s)), r"'0.bias' from .*\(4,\) to .*\(1,\)"),
        (rule_of(lambda w, s, task: (w, {"v": w["0.bias"]})), r"changed state\['v'\] from absent"),
        (rule_of(lambda w, s, task: (w, {}), zeros), r"changed state\['v'\] from .* to absent"),
        (rule_of(lambda w, s, task: (w, {"v": torch.zeros(3)}), zeros), r"state\['v'\] from .*\(2,\) to .*\(3,\)"),
        (rule_of(lambda w, s, task: (w, {"v": s["v"].add_(1)}), zeros), "in place"),
        (rule_of(lambda w, s, task: (w, s), lambda w, task: (w, {"n": 0})), r"Mine.init gave state\['n'\] as 0"),
        (rule_of(lambda w, s, task: task.query_outputs(w)), "transductive = True"),
        (rule_of(lambda w, s, task: task.gradients({"x": w["0.bias"]})), "no weight 'x'"),
        (rule_of(lambda w, s, task: task.gradients(w, task.outputs)), "tensor with one number"),
    ],
)
def test_a_rule_that_breaks_the_contract_is_refused(rule, message):
    learner, episode = build(rule)
    for call in (learner.meta_loss, lambda each: learner.adapt(*each[:2])):
        with pytest.raises(fewstep.FewstepError, match=message):
            call(episode)


def test_rule_and_preconditioner_are_one_attribute():
    learner, episode = build(fewstep.ALFA())
    assert learner.rule is learner.preconditioner
    with pytest.raises(fewstep.FewstepError, match="only one"):
        build(fewstep.ALFA(), preconditioner=fewstep.GAP())
    learner.rule = fewstep.L2F()
    with pytest.raises(fewstep.FewstepError, match="cannot be set on a learner afterwards"):
        learner.meta_loss(episode)
    learner.rule = None
    assert learner.preconditioner is None
    assert_close(learner.meta_loss(episode), build(None)[0].meta_loss(episode))


def test_a_learned_rate_has_the_true_gradient(graphs):
    rate = nn.Parameter(torch.tensor([RATE], dtype=torch.float32))
    learner, episode = build(fewstep.MetaSGD(), lr=rate)
    learner.meta_loss(episode).backward()
    above, below = (build(fewstep.MetaSGD(), lr=rate.item() + step)[0].meta_loss(episode) for step in (1e-6, -1e-6))
    assert_close(rate.grad, (above - below) / 2e-6)
    assert_matches_plain(Engine(learner, "compiled"), learner, [episode])
    for wrong in (torch.tensor(RATE), nn.Parameter(torch.ones(2))):
        with pytest.raises(fewstep.FewstepError, match="one finite number"):
            build(None, lr=wrong)


def test_a_learned_rate_trains_and_resumes(tmp_path):
    whole, episode = build(None, lr=nn.Parameter(torch.tensor(RATE)))
    first, second = copy.deepcopy(whole), copy.deepcopy(whole)
    fewstep.Trainer(whole, [episode], 1, engine="plain").fit(4)
    fewstep.Trainer(first, [episode], 1, engine="plain").fit(2, out=tmp_path)
    fewstep.Trainer(second, [episode], 1, engine="plain").fit(4, out=tmp_path)
    assert second.lr.item() == whole.lr.item() != first.lr.item() != RATE
