"""Describing an example of a new class by the training classes that it resembles."""

import torch
from torch import Tensor, nn

_TEMPERATURE = 2.0  # chosen on the validation classes of mini-ImageNet and CIFAR-FS


def with_class_probabilities(features: Tensor, logits: Tensor) -> Tensor:
    """Append the square roots of the softened probabilities, scaled to the length of the features.

    The roots have length 1, and the distance between two sets of them is the Hellinger distance, up to a factor.
    """
    roots = ((logits / _TEMPERATURE).log_softmax(1) / 2).exp()
    return torch.cat([features, features.norm(dim=1, keepdim=True) * roots], 1)


class WithClassProbabilities(nn.Module):
    """Takes the place of a classifier's output layer, so that the model returns `with_class_probabilities`."""

    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, features: Tensor) -> Tensor:
        return with_class_probabilities(features, self.classifier(features))
