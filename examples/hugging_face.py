"""A stock Hugging Face Trainer, which reads each loss back, on a BERT with random weights."""

import tempfile

import torch
from models import DEVICE
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
from workload import options

args = options(steps=50)
config, batch_size, length = BertConfig(), 64, 512
if DEVICE == "cpu":
    config.update({"hidden_size": 96, "num_hidden_layers": 2, "intermediate_size": 384})
    batch_size, length = 8, 128
tokens = torch.randint(config.vocab_size, (batch_size * 100, length))

with tempfile.TemporaryDirectory() as scratch:
    Trainer(
        BertForSequenceClassification(config),
        TrainingArguments(
            scratch,
            max_steps=args.steps,
            per_device_train_batch_size=batch_size,
            bf16=DEVICE == "cuda",
            save_strategy="no",
            logging_nan_inf_filter=not args.fixed,
            accelerator_config={"non_blocking": args.fixed},
            report_to="none",
        ),
        train_dataset=[{"input_ids": row, "labels": int(row[0] % 2)} for row in tokens],
    ).train()
