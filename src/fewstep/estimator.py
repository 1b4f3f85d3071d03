"""`FewShotClassifier`: `fewstep.adapt` behind scikit-learn's interface."""

import copy
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from fewstep.deploy.classifier import Classifier
from fewstep.errors import FewstepError, missing_extra
from fewstep.experiments.adapt import adapt

try:
    from sklearn.base import BaseEstimator, ClassifierMixin
except ImportError:  # `from fewstep import *` must work without the extra. Fitting names it
    BaseEstimator, ClassifierMixin = type("BaseEstimator", (), {}), type("ClassifierMixin", (), {})


class FewShotClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A scikit-learn classifier. It needs the extra `sklearn`.

    Args:
        backbone: "vectors" for rows of numbers. For photos or texts, a hub name, a backbone's folder or a run.
        method: the head, as for `fewstep.adapt`.
        tune: False keeps a pretrained backbone frozen.
        image_size: for a backbone, by default its own.
        device: where to compute.

    Attributes:
        classes_: the labels, in the order of the columns of `predict_proba`.
        model_: the adapted `Classifier`, to save or export.

    Examples:
        >>> x, y = [[0, 0.1], [0.2, 0], [1, 0.9], [0.8, 1]], ["low", "low", "high", "high"]
        >>> FewShotClassifier().fit(x, y).predict([[0.9, 0.9]]).tolist()
        ['high']
    """

    _waiting: list[tuple[Any, Any]]  # the examples of `partial_fit`, while they are all of one class

    def __init__(
        self,
        backbone: Any = "vectors",
        *,
        method: str | None = None,
        tune: bool | None = None,
        image_size: int | None = None,
        device: str = "cpu",
    ) -> None:
        self.backbone = backbone
        self.method = method
        self.tune = tune
        self.image_size = image_size
        self.device = device

    def fit(self, X: Any, y: Any) -> Self:
        """Adapt to the examples, and forget any earlier ones."""
        x, y = self._labelled(X, y, reset=True)
        if len(classes := np.unique(y)) < 2:
            raise FewstepError("All the examples are of one class. Add at least one other class.")
        self.model_, self.classes_, self._waiting = self._adapted(x, y.tolist()), classes, []
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Add examples, of new classes too. `classes` may name some that have none yet, whose probability is 0."""
        if first := not hasattr(self, "classes_"):
            self._waiting = []
        x, y = self._labelled(X, y, reset=first)
        every = self._union(getattr(self, "classes_", y), y, y if classes is None else classes)
        if hasattr(self, "model_"):
            self.model_ = self.model_.add(x, y.tolist(), separator="")
        else:
            self._waiting = [*self._waiting, *zip(x, y.tolist(), strict=True)]
            if len({label for _, label in self._waiting}) > 1:
                self.model_, self._waiting = self._adapted(*map(list, zip(*self._waiting, strict=True))), []
        self.classes_ = every
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the likeliest class of each input."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Return probabilities (inputs, classes). An input that cannot be read is an error."""
        from sklearn.utils.validation import check_is_fitted, validate_data

        check_is_fitted(self, "model_")
        if self.backbone == "vectors":  # in float64, so that an answer does not depend on its batch
            x = torch.tensor(validate_data(self, X, reset=False, dtype=np.float64, order="C"))
            own = (self.model_.scale * copy.deepcopy(self.model_.heads[0]).double()(x).values).softmax(1).numpy()
        else:
            found = self.model_.predict(_examples(X))
            if failed := [each.error for each in found if each.error]:
                raise FewstepError(failed[0])
            own = np.array([each.probabilities for each in found])
        place = {label: at for at, label in enumerate(self.classes_.tolist())}
        probabilities = np.zeros((len(own), len(place)))
        probabilities[:, [place[label] for label in self.model_.classes]] = own
        return probabilities

    @staticmethod
    def _union(*labels: Any) -> NDArray[Any]:
        from sklearn.utils.multiclass import unique_labels

        return unique_labels(*labels)  # it refuses a mix of texts and numbers

    def _adapted(self, x: Any, y: list[Any]) -> Classifier:
        options: dict[str, Any] = {name: getattr(self, name) for name in ("method", "tune", "image_size", "device")}
        model = adapt(self.backbone, x, y, classify=True, separator="", **options)
        if not isinstance(model, Classifier):
            raise FewstepError(f"{self.backbone} is a run on a table's groups. Use `fewstep.adapt` for that.")
        return model

    def _labelled(self, x: Any, y: Any, reset: bool) -> tuple[Any, NDArray[Any]]:
        with missing_extra("sklearn", "FewShotClassifier"):
            from sklearn.utils.multiclass import check_classification_targets
            from sklearn.utils.validation import column_or_1d, validate_data
        if self.backbone == "vectors":
            x, y = validate_data(self, x, y, reset=reset, dtype=np.float64, order="C")
        else:
            x, y = _examples(x), column_or_1d(y, warn=True)
        check_classification_targets(y)
        return x, y


def _examples(x: Any) -> list[Any]:
    """List photos or texts. A table of one column, as a `ColumnTransformer` gives, stands for that column."""
    if isinstance(x, str):
        raise FewstepError("Give a list of texts or photos, not one string.")
    if hasattr(x, "iloc") and x.ndim == 2 and x.shape[1] > 1:
        return list(x.to_dict("records"))
    x = x.to_numpy() if hasattr(x, "iloc") else x
    return list(x[:, 0] if getattr(x, "shape", ())[1:] == (1,) else x)
