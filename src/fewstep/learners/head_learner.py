"""Meta-learning an extractor through a head that is solved for each task."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewstep.data.episode import Episode, can_concatenate, checked, concatenate
from fewstep.data.labels import holds_values, task_classes
from fewstep.errors import FewstepError
from fewstep.heads.base import Head
from fewstep.heads.prototypes import Prototypes
from fewstep.heads.ridge import Ridge
from fewstep.learners.base import Loss
from fewstep.learners.fitting import FittingLearner
from fewstep.learners.functional import batch_norms, evaluating, tensors_of
from fewstep.learners.normalization import Normalization
from fewstep.models.mlp import MLP

_REGRESSION_LOSSES = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)


class HeadLearner(FittingLearner):
    """Fit a head to the support set's features, and train the extractor on the query loss, through that fit.

    With `heads.Prototypes` this is ProtoNet, with `heads.Ridge` R2-D2, and with `heads.SVM` MetaOptNet.

    Args:
        model: maps examples to their features, or to a Hugging Face output with `pooler_output`. It is not copied.
        head: from `fewstep.heads`. The learner trains a copy of it.
        loss: maps (predictions, targets) to one number.
        normalization: "running" is ordinary BatchNorm: training normalises a task's examples together and updates the
            stored statistics, which testing uses. "support" and "transductive" are as for `MAML`.

    Examples:
        >>> from fewstep.heads import Prototypes
        >>> learner = HeadLearner(nn.Flatten(), Prototypes())
        >>> predictor = learner.adapt(torch.tensor([[0.0], [10.0]]), torch.tensor([0, 1]))
        >>> predictor(torch.tensor([[8.0], [1.0]])).argmax(1).tolist()
        [1, 0]
    """

    def __init__(
        self, model: nn.Module, head: Head, loss: Loss = F.cross_entropy, *, normalization: Normalization = "running"
    ) -> None:
        super().__init__(model, loss, normalization, copy.deepcopy(head))
        compiles_quickly = type(model) is MLP and type(head) in (Prototypes, Ridge)
        self.compiles_by_default = head.pays_to_compile or compiles_quickly
        if loss in _REGRESSION_LOSSES or isinstance(loss, nn.MSELoss | nn.L1Loss | nn.SmoothL1Loss | nn.HuberLoss):
            head.require_regression()
        if (weight := next(model.parameters(), None)) is not None and weight.is_floating_point():
            self.head.to(weight.device, torch.promote_types(weight.dtype, torch.float32))

    def meta_loss(self, episode: Episode) -> Tensor:
        support_x, support_y, query_x, query_y = episode = checked(episode)
        if holds_values(support_y):
            self.count_classes(episode)
        if not torch.is_grad_enabled():
            return self._tested_loss(episode)
        tensors, extractor = tensors_of(self.model) if self.training else self.copy_tensors(), self.feature_extractor()
        if self.normalization == "running" and can_concatenate(support_x, query_x):
            features = self.run_model(tensors, concatenate([support_x, query_x]), how=extractor)[0]
            support, query = features.split([len(support_y), len(query_y)])
        else:
            with evaluating(batch_norms(self.model) if self.controls_batch_norm() else []):
                support, query = self._run_both(tensors, support_x, query_x, extractor)
        if (own := self.head.query_loss(support, support_y, query, query_y)) is not None:
            return own
        return self.compute_loss(self.head(support, support_y, query), query_y)

    def count_classes(self, episode: Episode) -> int | None:
        if episode.support_y.is_floating_point():
            self.head.require_regression()
            if self.loss is F.cross_entropy:
                raise FewstepError("The targets are real numbers, but the loss is cross-entropy. Give loss=F.mse_loss.")
            return None
        return task_classes(episode.support_y, episode.query_y)
