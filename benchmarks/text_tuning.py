"""Trials of the settings for tuning a sentence encoder, on the validation files alone.

    python benchmarks/text_tuning.py TEXT_FOLDER SET[,SET...] [SETTING=VALUE,... ...] [--encoder NAME] [--shots K]

Each argument after the sets is one trial, such as lr=1e-4,epochs=5, or `frozen`. The class names count as examples.
"""

import argparse
import time
from pathlib import Path

import torch
from text_sets import ENCODER, draws, read
from tokenizers import Tokenizer

from fewstep.heads.logistic import logistic
from fewstep.models.sentence_encoder import SentenceEncoder
from fewstep.models.sentence_hub import read_sentence_encoder
from fewstep.training.support_tuning import Tuning


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sets")
    parser.add_argument("trials", nargs="+")
    parser.add_argument("--encoder", default=ENCODER)
    parser.add_argument("--shots", type=int)
    parser.add_argument("--keep", type=Path, help="a folder for the features, to try heads on")
    arguments = parser.parse_args()
    backbone, tokenizer = read_sentence_encoder(arguments.encoder)
    encoder = SentenceEncoder(backbone.architecture.sizes, backbone.weights, None, 0)
    tokenizer = Tokenizer.from_str(tokenizer)

    def ids(texts: list[str]) -> torch.Tensor:
        return torch.tensor([[each.ids] for each in tokenizer.encode_batch(texts)])

    for trial in arguments.trials:
        pairs = [each.split("=") for each in trial.split(",") if "=" in each]
        tuning = Tuning(**{name: type(getattr(Tuning, name))(value) for name, value in pairs})
        for name in arguments.sets.split(","):
            valid, scores, started = read(arguments.folder, name, "valid"), [], time.process_time()
            for number, support in enumerate(draws(arguments.folder, name, arguments.shots, first_seed=100)):
                classes = sorted(set(support.label))
                x = ids([*support.text, *(label.replace("_", " ") for label in classes)])
                y, truth = (
                    torch.tensor(list(map(classes.index, each))) for each in ([*support.label, *classes], valid.label)
                )
                with torch.no_grad():
                    model, members = encoder, torch.nn.functional.one_hot(y)
                    if trial != "frozen":
                        model = tuning.tuned(encoder, list(x), encoder(x), members, lambda amount: None)
                    features, asked = model(x), model(ids(list(valid.text)))
                    if arguments.keep:
                        outside = read(arguments.folder, "clinc150", "outside-valid")
                        found = features, y, asked, truth, model(ids(list(outside.text)))
                        torch.save(
                            found,
                            arguments.keep / f"{arguments.encoder[-8:]} {name} {arguments.shots} {trial} {number}.pt",
                        )
                scores.append(100 * (logistic(0.03, features, y)(asked).argmax(1) == truth).double().mean().item())
            seconds = (time.process_time() - started) / len(scores)
            print(
                f"{trial} {name}: {sum(scores) / len(scores):.1f}% over {len(scores)} draw(s), {seconds:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
