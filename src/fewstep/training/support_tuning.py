"""Tuning a sentence encoder on a support set, at a cost that is linear in the examples.

Each class has a vector, which starts at the mean of its examples' features. The encoder and the vectors descend the
cross-entropy of the scaled cosine between the two. benchmarks/trials.csv has the trials behind the settings.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fewstep.devices import mixed_precision
from fewstep.models.sentence_encoder import PADDING, SentenceEncoder, by_length
from fewstep.progress import Advance

_TOKENS_AT_ONCE = 256  # in one backward pass on a CPU, which bounds both the padding and the memory
_REFERENCE_SIZE = 384 * 6**0.5  # width × √depth of all-MiniLM-L6-v2


@dataclass(frozen=True)
class Tuning:
    lr: float = 3e-4  # for all-MiniLM-L6-v2. A larger encoder gets less, in proportion to its width × √depth
    full_rate_from: int = 450  # examples. Fewer get less, in proportion to the square root of their number
    class_lr: float = 1e-3
    scale: float = 10.0
    noise: float = 0.5  # on the token embeddings, as a share of their spread (Jain et al. 2023, "NEFTune")
    batch_size: int = 32
    epochs: int = 3
    fewest_steps: int = 30

    def steps(self, examples: int) -> int:
        return max(self.fewest_steps, self.epochs * math.ceil(examples / self.batch_size))

    def work(self, examples: int) -> int:
        """How many examples the steps take in all."""
        return sum(map(len, self._batches(examples, torch.Generator())))

    def tuned(
        self, encoder: SentenceEncoder, texts: Sequence[Tensor], features: Tensor, members: Tensor, advance: Advance
    ) -> SentenceEncoder:
        """Return a tuned copy. All weights change but the embeddings, which the copy shares.

        Args:
            texts: token ids (windows, tokens). A step takes one window of a long text, at random.
            features: of the texts, under `encoder`.
            members: (texts, classes), true where a text has the class.
        """
        tables = [each.weight for each in encoder.modules() if isinstance(each, nn.Embedding)]
        encoder, device = copy.deepcopy(encoder, {id(each): each for each in tables}), tables[0].device
        weights = [each for each in encoder.body.parameters() if not any(each is table for table in tables)]
        encoder.requires_grad_(False)
        vectors = F.normalize(members.T.to(features) @ features, dim=1).to(device)
        for each in (*weights, vectors):
            each.requires_grad_(True)
        shares = _REFERENCE_SIZE / (encoder.width * encoder.depth**0.5), (len(texts) / self.full_rate_from) ** 0.5
        rates = self.lr * math.prod(min(1, share) for share in shares), self.class_lr
        groups: list[dict[str, Any]] = [{"params": weights}, {"params": [vectors]}]
        optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=device.type in ("cpu", "cuda"))
        noisy = encoder.token_embeddings().register_forward_hook(
            lambda module, ids, embedded: embedded + self.noise * embedded.std() * torch.randn_like(embedded)
        )
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), torch.enable_grad():
            random = torch.manual_seed(0)
            batches = self._batches(len(texts), random)
            encoder.body.train()
            for step, rows in enumerate(batches):
                windows = [_random_window(texts[row], random) for row in rows.tolist()]
                for chunk in by_length(list(map(len, windows)), _TOKENS_AT_ONCE * (1 if vectors.is_cpu else 16)):
                    ids = pad_sequence([windows[at] for at in chunk], batch_first=True, padding_value=PADDING)
                    with mixed_precision(device):
                        embedded = encoder(ids[:, None].to(device))
                    cosines = F.normalize(embedded.to(vectors), dim=1) @ F.normalize(vectors, dim=1).T
                    targets = F.normalize(members[rows[chunk]].to(cosines), p=1, dim=1)
                    (F.cross_entropy(self.scale * cosines, targets, reduction="sum") / len(rows)).backward()
                for group, rate in zip(optimizer.param_groups, rates, strict=True):
                    group["lr"] = rate * min((step + 1) / (0.1 * len(batches)), 1 - step / len(batches))
                optimizer.step()
                optimizer.zero_grad()
                advance(len(rows))
        noisy.remove()
        return encoder.requires_grad_(False).eval()

    def _batches(self, examples: int, random: torch.Generator) -> list[Tensor]:
        batches: list[Tensor] = []
        while len(batches) < self.steps(examples):
            batches += torch.randperm(examples, generator=random).tensor_split(math.ceil(examples / self.batch_size))
        return batches[: self.steps(examples)]


def _random_window(text: Tensor, random: torch.Generator) -> Tensor:
    real = text != PADDING
    window = int(torch.multinomial(real.sum(1).float(), 1, generator=random)) if len(text) > 1 else 0
    return text[window][real[window]]
