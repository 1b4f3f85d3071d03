"""A sentence encoder with random weights, saved as sentence-transformers saves one, and sentences for it."""

import json
import random
import string

import torch
from safetensors.torch import save_file

TOPICS = {
    "billing": "invoice charge refund payment price",
    "delivery": "parcel courier late shipping tracking",
    "login": "password account locked reset email",
    "repair": "broken screen battery cracked noise",
}
FILLERS = ["my", "the", "please", "help", "with", "a", "is", "about", "need", "again", "today", "why"]
WINDOW = 16


def sentences(count, topics=("billing", "delivery", "login"), seed=0):
    """So many distinct texts of each topic, and their labels. A topic's words may be given in the place of its name."""
    draw, found = random.Random(seed), {}
    for place, topic in enumerate(topics, 1):
        while len(found) < place * count:
            words = draw.sample(TOPICS.get(topic, topic).split(), 3) + draw.sample(FILLERS, 2)
            found[" ".join(draw.sample(words, 5))] = topic
    return list(found), list(found.values())


def save_encoder(folder, pooling="mean_tokens", dense=False, prompt="", width=32):
    import tokenizers
    import transformers

    words = [*TOPICS, *" ".join(TOPICS.values()).split(), *FILLERS, *string.ascii_lowercase, *string.digits, *",.:\"'"]
    tokens = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *words, *(f"##{c}" for c in string.ascii_lowercase)])
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordPiece({t: at for at, t in enumerate(tokens)}, unk_token="[UNK]")
    )
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]").save_pretrained(folder)
    sizes = {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": width}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.BertModel(
            transformers.BertConfig(vocab_size=len(tokens), max_position_embeddings=WINDOW, **sizes)
        )
        torch.nn.init.normal_(model.embeddings.word_embeddings.weight)
        layer = torch.nn.Linear(width, 12)
    model.save_pretrained(folder)
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), *[("2_Dense", "Dense")] * dense]
    files = {
        "modules.json": [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules],
        "sentence_bert_config.json": {"max_seq_length": WINDOW},
        "config_sentence_transformers.json": {"prompts": {"query": prompt}, "default_prompt_name": "query"},
        "1_Pooling/config.json": {f"pooling_mode_{pooling}": True},
        "2_Dense/config.json": {"out_features": 12, "bias": True, "activation_function": "torch.nn.Tanh"},
    }
    for name, contents in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(contents))
    save_file(
        {f"linear.{name}": each for name, each in layer.state_dict().items()}, folder / "2_Dense/model.safetensors"
    )
    return folder
