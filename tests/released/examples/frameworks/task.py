"""What the scripts of this folder share: a tiny GPT-2 or MLP, its data, and training on one device.

Each script trains through its framework, and then calls `check` on rank 0.
"""

import torch

STEPS, BATCH, RATE = 3, 8, 0.05


class Mlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(64, 16)
        self.blocks = torch.nn.Sequential(
            torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 64)
        )

    def forward(self, input_ids, labels):
        logits = self.blocks(self.embed(input_ids))
        return {"loss": torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels)}


def make_model(name):
    torch.manual_seed(0)
    if name == "mlp":
        return Mlp()
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = dict(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=4)  # noqa: C408
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return GPT2LMHeadModel(GPT2Config(**sizes, **dropout, bos_token_id=0, eos_token_id=0))


def make_optimizer(parameters):
    return torch.optim.SGD(parameters, lr=RATE, momentum=0.9)


def samples():
    """One batch. Every step trains on all of it, so its order does not matter."""
    tokens = torch.randint(64, (BATCH, 12), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in tokens]


def share(rank, ranks, device):
    tokens = torch.stack([sample["input_ids"] for sample in samples()[rank::ranks]]).to(device)
    return {"input_ids": tokens, "labels": tokens}


def check(title, name, trained, make_optimizer=make_optimizer):
    """`trained` has the whole parameters by name."""
    model = make_model(name)
    start = {key: value.detach().clone() for key, value in model.named_parameters()}
    optimizer = make_optimizer(model.parameters())
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(**share(0, 1, "cpu"))["loss"].backward()
        optimizer.step()
    ends = dict(model.named_parameters())
    moved = max((ends[key] - start[key]).abs().max().item() for key in start)
    gap = max((ends[key] - trained[key].cpu()).abs().max().item() for key in start)
    assert gap < 1e-3 * moved, f"{title}: parameters differ by {gap}, and have moved by {moved}"
    print(f"{title} matches one device: parameters differ by at most {gap:.1e}")
