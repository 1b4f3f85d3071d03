import runpy

import pytest
import torch
from helpers import ROOT, needs_compiler

import fewstep
from fewstep import testing

RowScale = runpy.run_path(str(ROOT / "examples" / "row_scale.py"))["RowScale"]


def maml(preconditioner=None, **options):
    return lambda model, loss: fewstep.MAML(model, loss, 2, 0.1, preconditioner=preconditioner, **options)


# name: (how to build it, the checks that it must fail)
LEARNERS = {
    "maml": (maml(), []),
    "gap": (maml(fewstep.GAP()), []),
    "approx-gap": (maml(fewstep.ApproximateGAP()), []),
    "the manual's example": (maml(RowScale()), []),
    "gap detached": (maml(fewstep.GAP(gradient="detached")), [testing.check_meta_gradient]),
    "gap first order, transductive": (
        maml(fewstep.GAP(), first_order=True, normalization="transductive"),
        [testing.check_meta_gradient, testing.check_queries_are_independent],
    ),
}
CHECKS = [pytest.param(c, marks=needs_compiler if c is testing.check_compiled_path else ()) for c in testing.CHECKS]


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("name", LEARNERS)
def test_conformance(name, check):
    build, fails = LEARNERS[name]
    if check in fails:
        with pytest.raises(AssertionError):
            check(build)
    else:
        check(build)


def faulty(rule):
    class Faulty(fewstep.Preconditioner):
        def __init__(self):
            super().__init__()
            self.calls = []
            self.register_buffer("total", torch.zeros(()))

        def initial(self, weight):
            return {"scale": torch.ones_like(weight)}

        def precondition(self, gradient, learned, step):
            self.calls.append(step)
            return rule(self, gradient, learned["scale"])

    return maml(Faulty())


@pytest.mark.parametrize(
    ("check", "rule"),
    [
        (testing.check_adapting_is_pure, lambda self, g, scale: g * scale * self.total.add_(1).clone()),
        (testing.check_predictor_matches_training, lambda self, g, scale: g * scale * (1 + self.training)),
        (testing.check_meta_gradient, lambda self, g, scale: g * scale.detach()),
        (testing.check_degenerate_gradients, lambda self, g, scale: g * scale / g.norm()),
        (testing.check_training_helps, lambda self, g, scale: g),
        (testing.check_resuming, lambda self, g, scale: g * scale / len(self.calls)),
    ],
)
def test_the_checks_catch_faults(check, rule):
    with pytest.raises(AssertionError):
        check(faulty(rule))
