"""LoRA on a Transformers model, with padded samples, micro-batches and one of Transformers' schedulers.

It needs `pip install transformers peft`. The model is tiny and random, so that nothing is downloaded. For a
real one, use AutoModelForCausalLM.from_pretrained and its tokenizer.
"""

import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import accel

IGNORED = -100


def collate(samples):
    labels = pad_sequence(samples, batch_first=True, padding_value=IGNORED)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels != IGNORED, "labels": labels}


def loss_fn(model, batch):
    return model(**batch, use_cache=False).loss


def predicted_tokens(batch):
    """The loss is a mean over these, so they are each micro-batch's weight."""
    return (batch["labels"][:, 1:] != IGNORED).sum()


torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=32,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    initializer_range=0.2,
)
adapters = peft.LoraConfig(r=4, lora_alpha=16, target_modules="all-linear")
model = peft.get_peft_model(transformers.LlamaForCausalLM(config), adapters)

# The task is to count: each sample is a run of consecutive ids.
samples = [torch.arange(start, start + length) for start in range(16) for length in (5, 8, 11, 14)]
data = DataLoader(samples, batch_size=16, shuffle=True, collate_fn=collate)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, 2, 8 * len(data))

# fuse=True skips the padding, and never holds all the logits.
engine = accel.prepare(model, optimizer=optimizer, scheduler=scheduler, clip=1.0, micro_batch=8, fuse=True)
loader = engine.loader(data)
for epoch in range(8):
    for batch in loader:
        loss = engine.train_step(batch, loss_fn, count=predicted_tokens)
    accel.print_rank_0(f"epoch {epoch}: loss {loss:.4f}")
