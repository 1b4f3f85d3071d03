import os
import runpy

import pytest
import torch
from helpers import ROOT, needs_compiler

import fewstep
from fewstep import heads, measures, testing

RowScale = runpy.run_path(str(ROOT / "examples" / "row_scale.py"))["RowScale"]


def maml(preconditioner=None, **options):
    return lambda model, loss: fewstep.MAML(model, loss, 2, 0.1, preconditioner=preconditioner, **options)


def with_head(head, **options):
    return lambda model, loss: fewstep.HeadLearner(model, head, loss, **options)


def classical(regularizer):
    return lambda model, loss: fewstep.Classical(model, loss, regularizer=regularizer)


def reptile(clustering):
    return lambda model, loss: fewstep.Reptile(model, loss, 2, 0.02, inner_batch=4, clustering=clustering)


# name: (a rule or how to build the learner, the checks that it must fail)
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
    "meta-sgd": (maml(fewstep.MetaSGD()), []),
    "meta-sgd-pd": (maml(fewstep.MetaSGD(positive=True)), []),
    "meta-curvature": (maml(fewstep.MetaCurvature()), []),
    "t-net": (maml(fewstep.TNet()), []),
    "mt-net": (maml(fewstep.MTNet()), [testing.check_meta_gradient, testing.check_predictor_matches_training]),
    "modgrad": (maml(fewstep.ModGrad(4)), []),
    "sparse-maml": (maml(fewstep.SparseMAML()), [testing.check_meta_gradient]),
    "pamela": (lambda model, loss: fewstep.MAML(model, loss, 3, 0.1, preconditioner=fewstep.PAMELA(3)), []),
    "maml++": (lambda model, loss: fewstep.MAMLPlusPlus(model, loss, 2, 0.1, anneal=0), []),
    "cavia": (maml(fewstep.CAVIA(3), adapted="1"), []),
    "alfa": (fewstep.ALFA(), []),
    "l2f": (fewstep.L2F(), []),
    "metal": (fewstep.MeTAL(), []),
    "metal, transductive": (
        fewstep.MeTAL(transductive=True),
        [testing.check_predictor_matches_evaluation, testing.check_predictor_matches_training],
    ),
    "zero-maml": (maml(head="zero"), []),
    "gap-proto-maml": (maml(fewstep.GAP(), head=heads.Prototypes()), []),
    "ridge-mixture": (lambda model, loss: fewstep.HeadLearner(model, heads.RidgeMixture(3, 4, 2), loss), []),
    "protonet": (with_head(heads.Prototypes()), []),
    "ridge": (with_head(heads.Ridge(), normalization="support"), []),
    "svm": (with_head(heads.SVM()), []),
    "classical": (classical(None), [testing.check_predictor_matches_training]),
    "classical-fc": (classical(measures.quadruple_fc), [testing.check_predictor_matches_training]),
    "classical-hv": (classical(measures.quadruple_hv), [testing.check_predictor_matches_training]),
    "reptile": (reptile(0.0), [testing.check_meta_gradient]),
    "reptile-wc": (reptile(0.1), [testing.check_meta_gradient]),
}
COMPILED = ("maml", "gap", "svm", "alfa")  # the others are traced and batched only, to save minutes
CHECKS = [pytest.param(c, marks=needs_compiler if c is testing.check_compiled_path else ()) for c in testing.CHECKS]


@pytest.mark.filterwarnings("ignore:A batch is trained on without the regularizer")
@pytest.mark.filterwarnings("ignore:Weight clustering does nothing on one task")
@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("name", LEARNERS)
def test_conformance(name, check, request):
    build, fails = LEARNERS[name]
    if check is testing.check_compiled_path and name not in COMPILED and not os.environ.get("FEWSTEP_TEST_COMPILE_ALL"):
        request.getfixturevalue("graphs")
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
        (testing.check_adapting_is_pure, lambda self, g, scale: g * scale / len(self.calls)),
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
