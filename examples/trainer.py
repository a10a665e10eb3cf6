"""A stock Hugging Face Trainer on GPT-2 with random weights and tokens. It knows nothing of sweepctl."""

import argparse
import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments


def build(folder, steps, batch=16, **options):
    tokens = torch.randint(0, 50_000, (4096, 512))
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    arguments = TrainingArguments(
        folder, max_steps=steps, per_device_train_batch_size=batch, bf16=True, save_strategy="no", **options
    )
    return Trainer(GPT2LMHeadModel(GPT2Config()), arguments, train_dataset=rows, eval_dataset=rows[:256])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=100_000)
    with tempfile.TemporaryDirectory() as output_folder:
        build(output_folder, parser.parse_args().steps).train()
