"""Reading a sentence encoder as sentence-transformers saves it, or a plain transformer, which gets mean pooling."""

import json
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from fewstep.errors import FewstepError, missing_extra
from fewstep.models.hub import Backbone
from fewstep.models.hub_files import CONFIG, MissingFileError, find_file, read_json, read_weights, reporting_damage
from fewstep.models.pretrained_net import Architecture
from fewstep.models.sentence_encoder import ACTIVATIONS, PADDING, POOLINGS, SentenceEncoder, quiet_transformers

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_LONGEST_WINDOW = 512  # tokens. Attention's cost grows with the square


def is_text_model(name: str) -> bool:
    with reporting_damage(name):
        return "vocab_size" in read_json(name, CONFIG)


def read_sentence_encoder(name: str) -> tuple[Backbone, str]:
    """Return the model, and its tokenizer as JSON. That starts a text with any prompt, and cuts it into windows."""
    if not is_text_model(name):
        raise FewstepError(f"{name} is not a model of text. Give a sentence encoder, such as {DEFAULT_ENCODER}.")
    with reporting_damage(name):
        config, prompt = read_json(name, CONFIG), _prompt(_optional(name, "config_sentence_transformers.json"))
        sizes: dict[str, Any] = {"transformer": config, "pooling": ["mean"], "dense": []}
        config.pop("_name_or_path", None)
        weights = {f"transformer.{key}": each for key, each in read_weights(name).items()}
        for module in _optional(name, "modules.json"):
            kind, folder = module["type"].rpartition(".")[2], f"{module['path']}/"
            if ".." in PurePosixPath(folder).parts or (folder.startswith("/") and kind in ("Pooling", "Dense")):
                raise ValueError("modules.json names a file in another folder")
            if kind == "Pooling":
                sizes["pooling"] = _poolings(name, read_json(name, folder + CONFIG), prompt)
            elif kind == "Dense":
                place = f"dense.{2 * len(sizes['dense'])}"
                weights |= {key.replace("linear", place): each for key, each in read_weights(name, folder).items()}
                sizes["dense"].append(_dense(name, read_json(name, folder + CONFIG)))
            elif kind not in ("Transformer", "Normalize"):
                raise _unsupported(name, f"a module {kind}")
        weights = {key: each.float() if each.is_floating_point() else each for key, each in weights.items()}
        body = SentenceEncoder(sizes, weights, None, 0).body
        architecture = Architecture(SentenceEncoder.family, sizes, 0, [], [])
        return Backbone(architecture, body.state_dict()), _tokenizer(name, config, prompt)


def _optional(name: str, file: str) -> Any:
    try:
        return json.loads(find_file(name, file).read_bytes())
    except MissingFileError:
        return {}


def _prompt(settings: Mapping[str, Any]) -> str:
    """The model's prompt for classification, or else its default one."""
    prompts = {key.lower(): text for key, text in (settings.get("prompts") or {}).items()}
    return prompts.get("classification") or prompts.get(str(settings.get("default_prompt_name")).lower()) or ""


def _poolings(name: str, settings: Mapping[str, Any], prompt: str) -> list[str]:
    if prompt and not settings.get("include_prompt", True):
        raise _unsupported(name, "a pooling that leaves out its prompt")
    if modes := settings.get("pooling_mode"):
        return [modes] if isinstance(modes, str) else list(modes)
    suffixes = ("", "_token", "_tokens")
    return [mode for mode in POOLINGS if any(settings.get(f"pooling_mode_{mode}{end}") for end in suffixes)]


def _dense(name: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    activation = settings["activation_function"].rpartition(".")[2]
    if activation not in ACTIVATIONS or settings.get("use_residual"):
        raise _unsupported(name, f"a dense layer with {activation}, or with a residual")
    return {"width": settings["out_features"], "bias": settings["bias"], "activation": activation}


def _unsupported(name: str, what: str) -> FewstepError:
    return FewstepError(f"{name} has {what}, which is not supported. Give another, such as {DEFAULT_ENCODER}.")


def _tokenizer(name: str, config: Mapping[str, Any], prompt: str) -> str:
    with missing_extra("text", "A model of text"):
        from tokenizers import normalizers
        from transformers import AutoTokenizer

    repository, _, revision = (name, "", "") if Path(name).is_dir() else name.partition("@")
    try:
        with quiet_transformers():
            published: Any = AutoTokenizer.from_pretrained(
                repository, revision=revision or None, trust_remote_code=False
            )
        tokenizer = published.backend_tokenizer
        if tokenizer.get_vocab_size() <= len(published.all_special_tokens):
            raise ValueError("it has no vocabulary")
    except Exception as error:  # tokenizers raises a plain Exception
        raise FewstepError(
            f"The tokenizer of {name} cannot be read ({str(error).strip()[:120]}). Give a model with a tokenizer.json."
        ) from None
    settings = _optional(name, "sentence_bert_config.json")
    steps: list[Any] = [normalizers.NFC(), normalizers.Strip()]
    steps += [normalizers.Prepend(prompt)] if prompt else []
    steps += [normalizers.Lowercase()] if settings.get("do_lower_case") else []
    tokenizer.normalizer = normalizers.Sequence(
        steps + ([] if tokenizer.normalizer is None else [tokenizer.normalizer])
    )
    positions = config.get("max_position_embeddings", _LONGEST_WINDOW + 2) - 2  # RoBERTa's first two are unused
    window = settings.get("max_seq_length") or min(published.model_max_length, positions)
    tokenizer.enable_truncation(min(window, _LONGEST_WINDOW))
    tokenizer.enable_padding(pad_id=PADDING)
    return tokenizer.to_str()
