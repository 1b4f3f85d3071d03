import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import classification, regression
from sklearn import linear_model
from torch import nn
from torch.testing import assert_close

import fewstep
from fewstep import measures
from fewstep.heads import SVM, Prototypes, Ridge

pytestmark = pytest.mark.usefixtures("float64")


def body():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh())


def descend(model, losses, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, **options)
    for loss in losses:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


@pytest.mark.parametrize("regularizer", [None, measures.quadruple_fc, measures.quadruple_hv])
def test_classical_training_is_the_ordinary_loop(regularizer):
    model, batches = (
        nn.Sequential(body(), nn.Linear(8, 3)),
        [(torch.randn(9, 4), torch.arange(9) % 3) for _ in range(4)],
    )
    learner = fewstep.Classical(copy.deepcopy(model), regularizer=regularizer, coefficient=0.3, head=Prototypes())
    fewstep.Trainer(learner, batches, 1, optimizer="sgd", lr=0.1, momentum=0.9, weight_decay=0.01, clip=None).fit(4)

    def loss(x, y):
        features = model[0](x)
        return F.cross_entropy(model[1](features), y) + (0.3 * regularizer(features, y) if regularizer else 0)

    descend(model, [lambda b=b: loss(*b) for b in batches], momentum=0.9, nesterov=True, weight_decay=0.01)
    assert_close(learner.model.state_dict(), model.state_dict())

    task, features = classification((4,), support=7, ways=7), model[0].eval()
    nearest = torch.cdist(features(task.query_x), features(task.support_x)).argmin(1)
    assert learner.adapt(*task[:2])(task.query_x).argmax(1).equal(nearest)


def test_protonet_training_is_the_ordinary_loop():
    model, episodes = body(), [classification((4,)) for _ in range(3)]
    learner = fewstep.HeadLearner(copy.deepcopy(model), Prototypes())
    learner.head.requires_grad_(False)
    fewstep.Trainer(learner, episodes, 1, optimizer="sgd", lr=0.1).fit(3)

    def loss(episode):
        support, query = model(torch.cat([episode.support_x, episode.query_x])).split([6, 9])
        return F.cross_entropy(-torch.cdist(query, support.view(2, 3, 8).mean(0)).square(), episode.query_y)

    descend(model, [lambda e=e: loss(e) for e in episodes])
    assert_close(learner.model.state_dict(), model.state_dict())


def test_the_ridge_head_regresses():
    learner, task = fewstep.HeadLearner(nn.Linear(3, 5), Ridge(0.3), F.mse_loss), regression()
    support, query = (learner.model(x).detach() for x in (task.support_x, task.query_x))
    expected = linear_model.Ridge(0.3, fit_intercept=False).fit(support, task.support_y).predict(query)
    expected = torch.from_numpy(expected).view(-1, 1)
    assert_close(learner.adapt(*task[:2])(task.query_x), expected)
    assert fewstep.evaluate(learner, [task]).mean == pytest.approx(F.mse_loss(expected, task.query_y))


@pytest.mark.parametrize("build", [fewstep.MAML, fewstep.Reptile, fewstep.Classical])
def test_a_fine_tuner_is_fitted_to_what_enters_the_output_layer(build):
    model, tasks = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), [classification((4,)) for _ in range(9)]
    right = [SVM()(model[:2](t.support_x), t.support_y, model[:2](t.query_x)).argmax(1) == t.query_y for t in tasks]
    assert fewstep.evaluate(build(model), tasks, fine_tuner=SVM()).mean == pytest.approx(
        torch.cat(right).double().mean()
    )


class Backwards(nn.Module):
    """Its output layer is registered first, and only a real input can go through it."""

    def __init__(self):
        super().__init__()
        self.last, self.first = nn.Linear(8, 3), nn.Linear(4, 8)

    def forward(self, x):
        return self.last(self.first(x[None] if x.dim() == 1 else x))


class Cosine(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.classes = nn.Linear(4, 8), nn.Parameter(torch.randn(8, 3))

    def forward(self, x):
        return F.normalize(self.first(x)) @ self.classes


def test_the_output_layer_is_the_last_to_run():
    learner, (x, y, query, _) = fewstep.Classical(Backwards()), classification((4,))
    default = fewstep.heads.Ridge(penalty=0.1, normalize=True)
    assert_close(learner.adapt(x, y)(query), default(learner.model.first(x), y, learner.model.first(query)))


def classical(outputs=3, **options):
    return fewstep.Classical(nn.Sequential(body(), nn.Linear(8, outputs)), **options)


def test_a_batch_without_a_quadruple_is_not_regularised_and_says_so():
    learner, batch = classical(regularizer=measures.quadruple_fc), (torch.randn(3, 4), torch.tensor([0, 0, 1]))
    with pytest.warns(UserWarning, match="without the regularizer"):
        assert_close(learner.meta_loss(batch), F.cross_entropy(learner.model(batch[0]), batch[1]))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda task: classical(2).meta_loss(task), "one for each training class"),
        (lambda task: classical().meta_loss(regression(4)), "cannot do regression"),
        (lambda task: fewstep.evaluate(fewstep.MAML(Cosine()), [task], fine_tuner=Ridge()), "a module of its own"),
        (
            lambda task: fewstep.HeadLearner(body(), SVM()).meta_loss(task._replace(support_y=task.support_y + 1)),
            "from 0 to 2",
        ),
        (lambda task: classical(regularizer=measures.r_hv), "quadruple_hv"),
        (lambda task: classical(regularizer="fc"), "must be a function"),
        (lambda task: fewstep.Classical(nn.Linear(4, 3)), "layers that give features"),
        (lambda task: fewstep.HeadLearner(body(), SVM()).meta_loss(regression(4)), "cannot do regression"),
        (lambda task: fewstep.HeadLearner(body(), Ridge()).meta_loss(regression(4)), "loss=F.mse_loss"),
        (
            lambda task: fewstep.HeadLearner(body(), Ridge()).meta_loss(task._replace(query_y=task.query_y + 1)),
            "no support",
        ),
        (lambda task: fewstep.evaluate(classical(), [task], fine_tuner="svm"), "fewstep.heads"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(fewstep.FewstepError, match=message):
        mistake(classification((4,)))
