"""MAML in JAX with optax, as a researcher would write it for speed. It needs `pip install jax optax`."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from torch import nn

FORMS = ("batched", "batched with a scan", "looped")  # the others unroll their steps


def mlp(model: nn.Module) -> tuple[Any, Callable[..., Any]]:
    """The weights of a ReLU network, and its mean squared error."""

    def loss(weights: Any, x: Any, y: Any) -> Any:
        for matrix, bias in weights[:-1]:
            x = jax.nn.relu(x @ matrix + bias)
        return jnp.mean((x @ weights[-1][0] + weights[-1][1] - y) ** 2)

    return [_dense(layer) for layer in model.modules() if isinstance(layer, nn.Linear)], loss


def conv4(model: nn.Module) -> tuple[Any, Callable[..., Any]]:
    """The weights of a Conv-4, and its cross-entropy on images whose channels are last."""

    def loss(weights: Any, x: Any, y: Any) -> Any:
        for filters, bias, scale, shift in weights[:-1]:
            # As a product of matrices, which is faster here than XLA's own convolution.
            side, padded = x.shape[1], jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
            patches = [padded[:, i : i + side, j : j + side] for i in range(3) for j in range(3)]
            x = jnp.concatenate(patches, 3) @ filters.reshape(-1, len(bias)) + bias
            x = (x - x.mean((0, 1, 2))) * jax.lax.rsqrt(x.var((0, 1, 2)) + 1e-5) * scale + shift
            side = x.shape[1] // 2
            x = jax.nn.relu(x[:, : 2 * side, : 2 * side].reshape(len(x), side, 2, side, 2, -1).max((2, 4)))
        logits = x.transpose(0, 3, 1, 2).reshape(len(x), -1) @ weights[-1][0] + weights[-1][1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    convolutions, norms = ([each for each in model if isinstance(each, kind)] for kind in (nn.Conv2d, nn.BatchNorm2d))
    blocks = [
        (c.weight.permute(2, 3, 1, 0), c.bias, n.weight, n.bias) for c, n in zip(convolutions, norms, strict=True)
    ]
    return [*([jnp.array(each.detach().numpy()) for each in block] for block in blocks), _dense(model[-1])], loss


def stacked(episodes: Iterable[Any], tasks: int, count: int) -> Iterator[Any]:
    """Repeat `count` batches of tasks, which are prepared beforehand and so cost JAX nothing."""
    episodes, batches = iter(episodes), []
    for _ in range(count):
        parts = map(np.stack, zip(*itertools.islice(episodes, tasks), strict=True))
        batches.append([jnp.array(np.moveaxis(part, 2, 4) if part.ndim == 5 else part) for part in parts])
    return itertools.cycle(batches)


def trainer(network: Any, batches: Iterator[Any], steps: int, rate: float, form: str) -> Callable[[], float]:
    """Return a function that makes one outer update by Adam, and gives its loss."""
    (weights, loss), optimizer = network, optax.adam(1e-3)

    def task_loss(weights: Any, task: Any) -> Any:
        def step(weights: Any, _: None) -> tuple[Any, None]:
            return jax.tree.map(lambda w, g: w - rate * g, weights, jax.grad(loss)(weights, *task[:2])), None

        return loss(jax.lax.scan(step, weights, length=steps, unroll="scan" not in form)[0], *task[2:])

    def apply(state: Any, value: Any, gradient: Any) -> tuple[Any, Any]:
        changes, moments = optimizer.update(gradient, state[1])
        return (optax.apply_updates(state[0], changes), moments), value

    @functools.partial(jax.jit, donate_argnums=0)
    def batched(state: Any, tasks: Any) -> tuple[Any, Any]:
        return apply(state, *jax.value_and_grad(lambda w: jax.vmap(task_loss, (None, 0))(w, tasks).mean())(state[0]))

    one = jax.jit(lambda weights, tasks, index: jax.value_and_grad(task_loss)(weights, [x[index] for x in tasks]))
    averaged = jax.jit(lambda state, each: apply(state, *jax.tree.map(lambda *parts: sum(parts) / len(each), *each)))

    def looped(state: Any, tasks: Any) -> tuple[Any, Any]:
        return averaged(state, [one(state[0], tasks, index) for index in range(len(tasks[0]))])

    update, state = looped if form == "looped" else batched, (weights, optimizer.init(weights))

    def step() -> float:
        nonlocal state
        state, value = update(state, next(batches))
        return float(value)

    return step


def _dense(layer: Any) -> list[Any]:
    return [jnp.array(layer.weight.detach().numpy().T), jnp.array(layer.bias.detach().numpy())]
