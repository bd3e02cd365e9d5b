"""GPT-2 in Hugging Face's Trainer. manyrank run -n 4 with_trainer.py ddp|fsdp"""

import os
import sys
import tempfile

import task
import torch
from transformers import Trainer, TrainingArguments

ranks = int(os.environ["WORLD_SIZE"])
sharding = {"fsdp": True, "fsdp_config": {"transformer_layer_cls_to_wrap": ["GPT2Block"]}}
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=task.BATCH // ranks,
        max_steps=task.STEPS,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        # GPT-2's count of tokens would include the first, which has no loss.
        average_tokens_across_devices=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **sharding if sys.argv[1] == "fsdp" else {},
    )
    trainer = Trainer(
        task.make_model("gpt2"),
        arguments,
        train_dataset=task.samples(),
        optimizer_cls_and_kwargs=(torch.optim.SGD, {"lr": task.RATE, "momentum": 0.9}),
    )
    trainer.model_accepts_loss_kwargs = False
    trainer.train()

trained = trainer.accelerator.get_state_dict(trainer.model_wrapped)
if trainer.is_world_process_zero():
    task.check(
        f"Trainer's {type(trainer.model_wrapped).__name__} on {ranks} ranks", "gpt2", trained
    )
trainer.accelerator.end_training()
