"""Meta-train LoRA adapters on a tiny frozen BERT with GAP, on the compiled path.

It needs `pip install transformers peft` and downloads nothing. For real text, load a pretrained model, and give
`ExampleSet` the output of `tokenizer(texts, padding=True, return_tensors="pt")`.
"""

import torch
from peft import LoraConfig, get_peft_model
from transformers import BertConfig, BertForSequenceClassification

import fewstep

torch.manual_seed(0)

# Made-up texts of 4 to 8 tokens, 20 on each of 60 topics. A topic uses 3 words of the vocabulary.
topics = torch.arange(60).repeat(20)
words = torch.randint(1, 40, (60, 3))
tokens = words[topics[:, None], torch.randint(3, (len(topics), 8))]
mask = (torch.arange(8) < torch.randint(4, 9, (len(topics), 1))).long()
texts = fewstep.data.ExampleSet({"input_ids": tokens * mask, "attention_mask": mask}, topics)
train, test = (texts.tasks(split, ways=2, shots=5, queries=5) for split in ("train", "test"))

config = BertConfig(
    vocab_size=40,
    hidden_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    intermediate_size=32,
    hidden_dropout_prob=0.0,
    attention_probs_dropout_prob=0.0,
    initializer_range=0.1,
    num_labels=2,
)
lora = LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["query", "value"])
model = get_peft_model(BertForSequenceClassification(config), lora)

# The adapters and the classifier adapt. GAP preconditions the adapters' matrices.
learner = fewstep.MAML(model, steps=2, lr=0.1, preconditioner=fewstep.GAP())
print("before:", fewstep.evaluate(learner, test, episodes=100))

trainer = fewstep.Trainer(learner, train, batch_size=4, lr=0.01, engine="compiled")
trainer.fit(300)
print(f"after 300 {trainer.engine} steps:", fewstep.evaluate(learner, test, episodes=100))

task = test.task_at(0)
predictor = learner.adapt(task.support_x, task.support_y)
print("predicted:", predictor(task.query_x).argmax(1).tolist())
print("true:     ", task.query_y.tolist())
