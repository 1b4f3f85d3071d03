"""A published text model: a transformer, which the library transformers builds, and its pooling."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewstep.errors import FewstepError, missing_extra, option
from fewstep.models.adapters import Tunable
from fewstep.models.layers import output_layer
from fewstep.models.pretrained_net import FEATURE_NORM, MAX_BLOCKS

PADDING = 2**31 - 1  # the id that fills a window up. No vocabulary has it, so no text can spell it
_TOKENS_AT_ONCE = 512  # on a CPU, more adds padding and is no faster. A GPU takes 16 times as many


def _weighted_mean(states: Tensor, weights: Tensor) -> Tensor:
    return (states * weights).sum(1) / weights.sum(1).clamp_min(1)


# From the tokens' states (windows, tokens, width) and their mask (windows, tokens, 1). The names are those of
# sentence-transformers.
POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.masked_fill(mask == 0, -1e4).amax(1),
    "mean": _weighted_mean,
    "mean_sqrt_len_tokens": lambda states, mask: (states * mask).sum(1) / mask.sum(1).clamp_min(1).sqrt(),
    "weightedmean": lambda states, mask: _weighted_mean(states, mask * mask.cumsum(1)),
    "lasttoken": lambda states, mask: _weighted_mean(states, mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))),
}
ACTIVATIONS = {each.__name__: each for each in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.Sigmoid)}


class SentenceEncoder(Tunable):
    """From token ids (batch, windows, tokens), filled up with `PADDING`, to (batch, outputs) or to features.

    A long text has several windows, whose embeddings are averaged by their lengths. It also accepts its own features,
    so that a frozen encoder need run only once per text. Only `head` and the last `blocks` blocks are trainable.

    Args:
        sizes: the `transformer`'s configuration, the `pooling` modes, and the `dense` layers after them.
    """

    family = "sentence encoder"

    def __init__(
        self, sizes: Mapping[str, Any], weights: Mapping[str, Tensor], outputs: int | None, blocks: int
    ) -> None:
        super().__init__()
        own = {name.partition(".")[2]: each for name, each in weights.items() if name.startswith("transformer.")}
        transformer, self._poolings = build_transformer(sizes["transformer"], own), list(sizes["pooling"])
        if unknown := set(self._poolings) - POOLINGS.keys():
            raise FewstepError(f"The pooling {min(unknown)!r:.40} is not supported. Give another sentence encoder.")
        width, dense = transformer.config.hidden_size * len(self._poolings), nn.Sequential()
        for layer in sizes["dense"]:
            dense.append(nn.Linear(width, width := layer["width"], layer["bias"], device="meta"))
            dense.append(ACTIVATIONS[layer["activation"]]())
        dense.load_state_dict(
            {name.partition(".")[2]: each.clone() for name, each in weights.items() if name.startswith("dense.")},
            assign=True,
        )
        self.body = nn.ModuleDict({"transformer": transformer, "dense": dense}).requires_grad_(False)
        self._padding_token = getattr(transformer.config, "pad_token_id", None) or 0
        self.width, self.depth = int(transformer.config.hidden_size), int(transformer.config.num_hidden_layers)
        stack = _blocks_of(transformer)
        if blocks > len(stack):
            raise FewstepError(
                f"The backbone has {len(stack)} blocks, so {option('blocks')} cannot be {blocks}. Lower it."
            )
        for block in stack[len(stack) - blocks :]:
            block.requires_grad_(True)
        self.head = output_layer(width, outputs)
        for weight in self.head.parameters():  # a random head would send noisy gradients into good features
            nn.init.zeros_(weight)
        self.train()

    def train(self, mode: bool = True) -> "SentenceEncoder":
        """Dropout stays off, as in the image models, so that an inner loop is repeatable. Tuning turns it on."""
        super().train(mode)
        self.body.eval()
        return self

    def token_embeddings(self) -> nn.Module:
        transformer: Any = self.body["transformer"]
        return transformer.get_input_embeddings()

    def forward(self, x: Tensor) -> Tensor:
        if x.is_floating_point():
            return self.head(x)
        windows, lengths = x.flatten(0, 1), (x != PADDING).sum(2, keepdim=True)
        with self.with_adapters():
            pooled = self._pooled(windows) if torch.compiler.is_exporting() else self._pooled_by_length(windows)
            mean = _weighted_mean(pooled.view(x.shape[0], x.shape[1], pooled.shape[1]), lengths.to(pooled.dtype))
            return self.head(FEATURE_NORM * F.normalize(self.body["dense"](mean), dim=1))

    def _pooled(self, ids: Tensor) -> Tensor:
        real = ids != PADDING
        attended = real | (torch.arange(ids.shape[1], device=ids.device) == 0)  # an empty window would give NaN
        inputs = {"input_ids": torch.where(real, ids, self._padding_token), "attention_mask": attended.long()}
        states = self.body["transformer"](**inputs)[0]
        return torch.cat([POOLINGS[name](states, real[..., None].to(states.dtype)) for name in self._poolings], 1)

    def _pooled_by_length(self, ids: Tensor) -> Tensor:
        """Run windows of similar length together, so that little time goes on padding, and none on empty windows."""
        lengths = (ids != PADDING).sum(1).tolist()
        chunks = by_length(lengths, _TOKENS_AT_ONCE * (1 if ids.is_cpu else 16))
        pooled = torch.cat([self._pooled(ids[rows, : lengths[rows[0]]]) for rows in chunks])
        order = torch.tensor([row for rows in chunks for row in rows], device=ids.device)
        return pooled.new_zeros(len(ids), pooled.shape[1]).index_copy(0, order, pooled)


def stack_windows(texts: Sequence[Tensor]) -> Tensor:
    """Stack token ids (windows, tokens) of different sizes."""
    stacked = torch.full((len(texts), *(max(each.shape[axis] for each in texts) for axis in (0, 1))), PADDING)
    for row, each in enumerate(texts):
        stacked[row, : each.shape[0], : each.shape[1]] = each
    return stacked


def by_length(lengths: Sequence[int], tokens: int) -> list[list[int]]:
    """Group the indices of the lengths above 0, longest first, into chunks of about so many tokens with padding."""
    order = sorted((row for row, length in enumerate(lengths) if length), key=lambda row: -lengths[row])
    chunks, start = [], 0
    while start < len(order):
        chunks.append(order[start : (start := start + math.ceil(tokens / lengths[order[start]]))])
    return chunks


def build_transformer(settings: Mapping[str, Any], weights: Mapping[str, Tensor]) -> Any:
    """Build one of the architectures that come with transformers. No setting can make it fetch or run other code."""
    with missing_extra("text", "A model of text"):
        import transformers

    unsafe = ("auto_map", "implementation", "quantization", "custom_", "dtype", "transformers_", "_plan", "per_layer")
    kept = {name: each for name, each in settings.items() if name[0] != "_" and not any(map(name.count, unsafe))}
    if (family := kept.pop("model_type")) not in transformers.CONFIG_MAPPING:
        raise FewstepError(
            f"transformers {transformers.__version__} does not know the architecture {family!r:.40}, and code that "
            "comes with a model is never run. Upgrade transformers, or give another sentence encoder."
        )
    if any(isinstance(each, int) and each > MAX_BLOCKS for name, each in kept.items() if "layer" in name):
        raise FewstepError(f"The backbone has over {MAX_BLOCKS} blocks, the limit.")
    config = transformers.AutoConfig.for_model(family, **kept)
    config.use_cache = False
    classes = transformers.MODEL_MAPPING
    if family.endswith("t5"):  # its sentence encoders have no decoder
        classes = transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    architecture: Any = classes[type(config)]
    with quiet_transformers(), torch.random.fork_rng(devices=[]):
        with torch.device("meta"):  # so no size in the settings can ask for much more memory than the weights take
            if architecture(config).num_parameters() > 2 * sum(each.numel() for each in weights.values()):
                raise ValueError("it has too few weights for its sizes")
        with torch.device("cpu"):
            model, report = architecture.from_pretrained(
                None,
                config=config,
                state_dict={name: each.clone() for name, each in weights.items()},
                attn_implementation="sdpa" if architecture._supports_sdpa else "eager",  # noqa: SLF001
                output_loading_info=True,
            )
    if missing := [name for name in report["missing_keys"] if not name.startswith("pooler.")]:
        raise ValueError(f"it lacks the weight {min(missing)}")
    if hasattr(model, "pooler"):
        model.pooler = None
    return model


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def _blocks_of(transformer: nn.Module) -> Sequence[nn.Module]:
    lists = [module for module in transformer.modules() if isinstance(module, nn.ModuleList)]
    return list(lists[0]) if lists else []
