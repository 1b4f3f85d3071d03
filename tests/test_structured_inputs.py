"""Inputs that are dicts or tuples, Hugging Face models, and frozen weights."""

import collections
import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches_plain, batch_of, classification, spread_m
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import fewstep
from fewstep.data import ExampleSet
from fewstep.engine.engine import MAX_SHAPES, Engine
from fewstep.engine.mapper import Mapper
from fewstep.engine.predictions import CHUNK_TASKS
from fewstep.heads import Prototypes, Ridge
from fewstep.learners.batch import Batch


class Joined(nn.Sequential):
    """Takes one tensor. Each subclass takes its columns in two parts, and so must give the same numbers."""

    def __init__(self):
        torch.manual_seed(1)
        super().__init__(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3))

    def run(self, left, right):
        return super().forward(torch.cat([left, right], 1))


class WholeDict(Joined):
    split = staticmethod(lambda x: collections.UserDict(left=x[:, :2], rest={"right": (x[:, 2:],)}))

    def forward(self, x):
        return self.run(x["left"], x["rest"]["right"][0])


class Keywords(Joined):
    split = staticmethod(lambda x: {"right": x[:, 2:], "left": x[:, :2]})

    def forward(self, left=None, right=None, **unused):
        return self.run(left, right)


class WholeTuple(Joined):
    split = staticmethod(lambda x: (x[:, :2], x[:, 2:]))

    def forward(self, x):
        return self.run(*x)


class Members(WholeTuple):
    def forward(self, left, right):
        return self.run(left, right)


def split(kind, episode):
    return episode._replace(support_x=kind.split(episode.support_x), query_x=kind.split(episode.query_x))


LEARNERS = {
    "gap": lambda model: fewstep.MAML(model, steps=2, lr=0.1, preconditioner=fewstep.GAP()),
    "stepwise": lambda model: fewstep.MAML(model, steps=6, lr=0.1, head="zero"),
    "metal": lambda model: fewstep.MAML(model, steps=1, rule=fewstep.MeTAL(transductive=True)),
    "maml++": lambda model: fewstep.MAMLPlusPlus(model, steps=2, lr=0.1),
    "reptile": lambda model: fewstep.Reptile(model, steps=2, inner_batch=4, normalization="transductive"),
    "head": lambda model: fewstep.HeadLearner(model, Ridge()),
    "classical": fewstep.Classical,
}


@pytest.mark.parametrize("kind", [WholeDict, Keywords, WholeTuple, Members])
@pytest.mark.parametrize("name", LEARNERS)
def test_every_learner_gives_the_numbers_of_one_tensor(name, kind, float64):
    tasks = [classification((5,)) for _ in range(2)]
    parted = [split(kind, task) for task in tasks]
    expected, learner = LEARNERS[name](Joined()), LEARNERS[name](kind())
    assert fewstep.Trainer(learner, parted, 2, engine="plain").step() == pytest.approx(
        fewstep.Trainer(expected, tasks, 2, engine="plain").step()
    )
    assert_close(learner.state_dict(), expected.state_dict())
    assert fewstep.evaluate(learner, parted) == fewstep.evaluate(expected, tasks)
    for rows in (1, 9):
        x = tasks[0].query_x[:rows]
        assert_close(learner.adapt(*parted[0][:2])(kind.split(x)), expected.adapt(*tasks[0][:2])(x))


@pytest.mark.parametrize("name", ["stepwise", "reptile"])
def test_compiled_training_on_dicts(name, graphs, float64):
    tasks = [classification((5,)) for _ in range(2)]
    expected, learner = LEARNERS[name](Joined()), LEARNERS[name](WholeDict())
    trainer = fewstep.Trainer(learner, [split(WholeDict, task) for task in tasks], 2, engine="compiled")
    assert trainer.step() == pytest.approx(fewstep.Trainer(expected, tasks, 2, engine="plain").step())
    assert_close(learner.state_dict(), expected.state_dict())


def test_traced_evaluation_does_not_mix_up_keys_in_another_order(float64, caplog):
    tasks = [classification((5,)) for _ in range(2 * CHUNK_TASKS)]
    parted = [split(Keywords, task) for task in tasks]
    parted[-1] = parted[-1]._replace(query_x=dict(reversed(parted[-1].query_x.items())))
    expected = fewstep.evaluate(LEARNERS["gap"](Joined()), tasks, engine="plain")
    assert fewstep.evaluate(LEARNERS["gap"](Keywords()), parted) == expected
    assert "batching failed" not in caplog.text


@pytest.mark.parametrize("kind", [WholeDict, Members])
def test_a_loader_of_stacked_tasks_trains_and_resumes(kind, tmp_path, float64):
    tasks = [classification((5,)) for _ in range(4)]
    parted, expected = [split(kind, task) for task in tasks], LEARNERS["gap"](Joined())
    fewstep.Trainer(expected, tasks, 2, engine="plain").fit(3)

    def fit(tasks, iterations):
        learner = LEARNERS["gap"](kind())
        trainer = fewstep.Trainer(learner, DataLoader(tasks, batch_size=2), 2, engine="plain", device="cpu")
        trainer.fit(iterations, validation=parted[:2], out=tmp_path)
        return learner

    fit(parted, 1)
    assert_close(fit(parted, 3).state_dict(), expected.state_dict())
    with pytest.raises(fewstep.FewstepError, match="other tasks"):
        fit([split(kind, task._replace(query_x=task.query_x + 1)) for task in tasks], 4)


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.out = nn.Embedding(10, 4), nn.Linear(4, 3)

    def forward(self, tokens):
        return self.out(self.table(tokens).mean(1))


def texts(support_length, query_length):
    support, query = torch.randint(10, (3, support_length)), torch.randint(10, (3, query_length))
    return fewstep.Episode({"tokens": support}, torch.arange(3), {"tokens": query}, torch.arange(3))


def test_varying_lengths_compile_a_bounded_number_of_times(graphs, float64):
    learner = fewstep.MAML(Bag(), steps=1)
    engine = Engine(learner)
    for length in range(2, 8, 2):
        assert_matches_plain(engine, learner, [texts(length, 3), texts(length + 1, 2)])
    assert len(graphs) == MAX_SHAPES


def test_classical_takes_support_and_queries_of_different_lengths():
    model, task = Bag(), texts(2, 5)
    logits = torch.cat([model(**task.support_x), model(**task.query_x)])
    assert_close(fewstep.Classical(model).meta_loss(task), F.cross_entropy(logits, torch.arange(6) % 3))


@pytest.mark.parametrize(
    ("kind", "x", "message"),
    [
        (Members, {"left": torch.ones(2, 2), "other": torch.ones(2, 3)}, r"keys \['left', 'other'\].*\(left, right\)"),
        (Keywords, (torch.ones(2, 2), torch.ones(2, 3)), "both the tuple and its members"),
        (Members, (torch.ones(2, 1),) * 3, "neither the tuple nor its members"),
        (Keywords, {"left": torch.ones(2, 2), "right": torch.ones(3, 3)}, r"support_x\['right'\] has shape \(3, 3\)"),
        (Keywords, {"left": ["a", "b"]}, r"support_x\['left'\]\[0\] is a str"),
        (Keywords, {}, "holds no tensor"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(kind, x, message):
    with pytest.raises(fewstep.FewstepError, match=message):
        fewstep.MAML(kind()).adapt(x, torch.arange(2))


@pytest.mark.parametrize("form", ["columns", "pairs", "dicts", "tuples", "random"])
def test_an_example_set_of_dicts_draws_the_tasks_of_one_of_arrays(form):
    x, labels = torch.randn(60, 5), list(range(15)) * 4
    rows = [{"left": row[:2], "right": row[2:].tolist(), "flag": True} for row in x]
    dicts = [row | {"label": label} for row, label in zip(rows, labels, strict=True)]

    class Noisy(torch.utils.data.Subset):
        __getitems__ = None

        def __getitem__(self, index):
            return dicts[index] | {"noise": torch.rand(1)}

    examples = {
        "columns": lambda: ExampleSet(Keywords.split(x), labels),
        "pairs": lambda: ExampleSet(list(zip(rows, labels, strict=True))),
        "dicts": lambda: ExampleSet(torch.utils.data.Subset(dicts, range(60))),
        "tuples": lambda: ExampleSet([(row[:2], row[2:]) for row in x], labels),
        "random": lambda: ExampleSet(Noisy(dicts, range(60))),
    }[form]()
    task = examples.tasks("val", shots=2, queries=2).task_at(3)
    queries = task.query_x
    joined = torch.cat(queries if form == "tuples" else [queries["left"], queries["right"]], 1)
    if form == "random":  # its pool draws a seed first
        found = [labels[int((x == row).all(1).nonzero())] for row in joined]
        assert len(set(zip(found, task.query_y.tolist(), strict=True))) == 5
        assert queries["noise"].shape == (10, 1)
    else:
        assert_close(joined, ExampleSet(x, labels).tasks("val", shots=2, queries=2).task_at(3).query_x)
    assert form == "tuples" or "label" not in queries


def test_an_example_set_asks_for_padding():
    with pytest.raises(fewstep.FewstepError, match=r"\{'ids': \[2\]\} and \{'ids': \[3\]\}. Pad"):
        ExampleSet([{"ids": [1, 2], "label": 0}, {"ids": [1, 2, 3], "label": 1}])


def bert(kind="BertForSequenceClassification", **options):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=10, initializer_range=0.5, num_labels=3, **sizes)
    return getattr(transformers, kind)(config, **options)


def with_lora(model, **options):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["query"], **options))


def encodings():
    """A task as a tokenizer gives it, with padding."""
    from transformers import BatchEncoding

    def encoding():
        mask = torch.arange(4) < torch.randint(2, 5, (6, 1))
        return BatchEncoding({"input_ids": torch.randint(1, 10, (6, 4)) * mask, "attention_mask": mask.long()})

    return fewstep.Episode(encoding(), torch.arange(6) % 3, encoding(), torch.arange(6) % 3)


def test_bert_with_lora_under_gap_compiles_and_equals_eager(graphs, float64):
    model = with_lora(bert(), task_type="SEQ_CLS").eval()
    learner = spread_m(fewstep.MAML(model, steps=2, lr=0.1, preconditioner=fewstep.GAP()))
    assert [name.split(".")[-3] for name in learner.preconditioner.learned()] == ["lora_A", "lora_B"]
    tasks, twin = [encodings() for _ in range(2)], copy.deepcopy(learner)
    compiled, plain = (fewstep.Trainer(x, tasks, 2, lr=0.05, engine=e) for x, e in [(learner, "auto"), (twin, "plain")])
    losses = []
    for step in range(4):  # B starts at 0, so the first gradient of A is 0
        losses.append(compiled.step())
        assert losses[-1] == pytest.approx(plain.step())
        if step == 1:  # an eager pass in between must not cause another trace
            fewstep.evaluate(learner, tasks[:1])
    assert (compiled.engine, len(graphs)) == ("compiled", 1)
    assert losses[-1] < 0.95 * losses[0]
    assert_close(learner.state_dict(), twin.state_dict())


def test_episodes_of_dicts_move_to_a_device():
    moved = split(WholeDict, classification((5,))).to("meta")
    assert moved.support_x["left"].is_meta and moved.query_x["rest"]["right"][0].is_meta and moved.query_y.is_meta


def test_hugging_face_outputs():
    task, encoder, classifier = encodings(), with_lora(bert("BertModel")).eval(), bert().eval()
    assert_close(fewstep.MAML(classifier, steps=0).adapt(*task[:2])(task.query_x), classifier(**task.query_x).logits)
    support, query = (encoder(**x).pooler_output for x in task[::2])
    expected = Prototypes()(support, task.support_y, query)
    for learner in (fewstep.HeadLearner(encoder, Prototypes()), fewstep.MAML(encoder, steps=0, head=Prototypes())):
        assert_close(learner.adapt(*task[:2])(task.query_x), expected)
        assert_close(learner.meta_loss(task), F.cross_entropy(expected, task.query_y))

    def first_token(output, y):
        return F.cross_entropy(output.last_hidden_state[:, 0], y)

    unpooled = bert("BertModel", add_pooling_layer=False).eval()
    loss = fewstep.MAML(unpooled, first_token, steps=0).meta_loss(task)
    assert_close(loss, first_token(unpooled(**task.query_x), task.query_y))
    for learner, message in [
        (fewstep.HeadLearner(unpooled, Prototypes()), "no pooler_output"),
        (fewstep.MAML(encoder), "no logits"),
        (fewstep.Classical(encoder), "needs logits"),
        (fewstep.MAML(classifier, lambda output, y: F.cross_entropy(output.logits, y)), "logits themselves"),
    ]:
        with pytest.raises(fewstep.FewstepError, match=message):
            learner.meta_loss(task)


def partly_frozen(**options):
    model = nn.Sequential(nn.Linear(5, 101).requires_grad_(False), nn.Linear(101, 103).requires_grad_(False))
    return fewstep.MAML(model.extend([nn.Tanh(), nn.Linear(103, 3)]), **options)


def test_predictors_share_frozen_weights_and_stay_independent():
    learner, task = partly_frozen(), classification((5,))
    first, second = learner.adapt(*task[:2]), learner.adapt(*task[:2])
    expected, weight = first(task.query_x), learner.model[1].weight
    assert torch._C._data_address(first.model[1].weight) == torch._C._data_address(second.model[1].weight)

    before = weight.clone()
    second.model[1].weight.data += 1  # as peft's merge_and_unload does
    assert weight.equal(before)
    weight.data *= 2
    assert learner.adapt(*task[:2]).model[1].weight.equal(2 * before)
    learner.load_state_dict(partly_frozen().state_dict())
    fewstep.Trainer(learner.requires_grad_(), [task], 1, engine="plain").step()
    learner.double()
    assert first(task.query_x).equal(expected)


@pytest.mark.parametrize("steps", [1, 6])
def test_batched_programs_hold_one_copy_of_a_frozen_weight(steps, graphs):
    list(Engine(partly_frozen(steps=steps)).results([classification((5,))] * 4, batch_of(4)))
    values = [node.meta.get("val") for graph in graphs for node in graph.graph.nodes]
    assert max(v.untyped_storage().nbytes() for v in values if isinstance(v, torch.Tensor)) == 101 * 103 * 4


def test_batched_adaptation_hands_frozen_weights_on():
    learner, tasks = partly_frozen(), [classification((5,))[:2] for _ in range(3)]
    mapper = Mapper(learner)
    with learner.testing_mode():
        adapted = itertools.chain(*learner.weights_after(tasks, [2], Batch(3, mapper=mapper)))
        assert all(tensors["1.weight"] is learner.model[1].weight for tensors in adapted)
    assert mapper.failure is None
