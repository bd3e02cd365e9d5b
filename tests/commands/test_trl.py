"""TRL's own training script on a tiny Llama. Its defaults include bfloat16 and Triton."""

import json

import pytest
import torch

pytestmark = pytest.mark.slow

RANKS, WORDS, LENGTH, RATE = 2, 32, 6, 0.01
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}


def write_model(folder):
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(WORDS)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0").save_pretrained(folder)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=WORDS,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
    )
    model = LlamaForCausalLM(config)
    model.save_pretrained(folder)
    return model


def write_samples(folder):
    """One for each rank, so that every step trains on all of them."""
    tokens = torch.randint(1, WORDS, (RANKS, LENGTH), generator=torch.Generator().manual_seed(1))
    folder.mkdir()
    lines = [json.dumps({"input_ids": row}) for row in tokens.tolist()]
    (folder / "train.jsonl").write_text("\n".join(lines))
    return tokens


def write_zero_3(path, offload):
    optimizer = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": optimizer},
        "zero_optimization": {
            "stage": 3,
            "reduce_bucket_size": "auto",
            "stage3_gather_16bit_weights_on_model_save": True,
            "offload_optimizer": {"device": offload, "pin_memory": True},
            "offload_param": {"device": offload, "pin_memory": True},
        },
    }
    path.write_text(json.dumps(config))


def steps_on_one_device(model, tokens):
    """The loss and the gradients' norm of two steps in float32."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, weight_decay=0)
    for _ in range(2):
        optimizer.zero_grad()
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        yield loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()
        optimizer.step()


@pytest.mark.parametrize(
    ("flags", "sign"),
    [
        ("--fsdp full_shard", "reduce_scatter"),
        ("--use_liger_kernel", "liger_kernel/ops"),
        ("--deepspeed none.json", "in place of DeepSpeed's FusedAdam"),
        ("--deepspeed cpu.json", "in place of DeepSpeed's CPUAdam"),
    ],
    ids=["fsdp", "liger", "zero-3", "zero-3 with offload"],
)
def test_its_steps_match_one_device(shell, flags, sign):
    model, tokens = write_model(shell.folder / "model"), write_samples(shell.folder / "samples")
    for offload in ("none", "cpu"):
        write_zero_3(shell.folder / f"{offload}.json", offload)
    command = f"""
        manyrank run -n {RANKS} --trace trace.json --preload trl.trainer.sft_trainer
        -m trl.scripts.sft {flags}
        --model_name_or_path model --dataset_name samples --output_dir out --max_steps 2
        --per_device_train_batch_size 1 --learning_rate {RATE} --lr_scheduler_type constant
        --logging_steps 1
    """
    outcome = shell.call(*command.split(), HF_HOME=str(shell.folder / "cache"), **OFFLINE).clean()
    assert sign in outcome.err + (shell.folder / "trace.json").read_text()
    state = json.loads((shell.folder / "out/checkpoint-2/trainer_state.json").read_text())
    logged = [(step["loss"], step["grad_norm"]) for step in state["log_history"]]
    expected = list(steps_on_one_device(model, tokens))
    assert expected[1][0] < 0.7 * expected[0][0], "a wrong update must show in the second loss"
    torch.testing.assert_close(logged, expected, rtol=0.02, atol=0)
