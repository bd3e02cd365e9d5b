"""Scripts that compute something else on one rank, so that the reference takes from the ranks."""

import pytest
from parity_scripts import assert_not_comparable, assert_passed, parity

slow = pytest.mark.slow

PER_GPU = "lambda step: batch(step, rank, 4)"
NOISE = "lambda y: (y + torch.randn_like(y)).square().mean()"


@pytest.mark.parametrize(
    ("body", "says"),
    [
        (f"train(DDP(mlp(nn.Dropout(0.5), seed=rank)), {PER_GPU})", "their random numbers"),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("train(DDP(mlp(seed=size)))", "random starting values"),
                ("train(DDP(mlp(nn.BatchNorm1d(10))))", "one pass for each of their 2 shares"),
                (f"train(DDP(mlp()), {PER_GPU}, lr=0.01 * size)", "their learning rates"),
                (f"train(DDP(mlp(seed=rank)), loss={NOISE})", "the ranks' data"),
                (
                    "train(DDP(mlp(seed=rank)), lambda _: torch.randn(8 // size, 6).cuda())",
                    "joined",
                ),
                (f"train(torch.compile(DDP(mlp(nn.Dropout(0.5)))), {PER_GPU})", "random numbers"),
            ]
        ),
    ],
)
def test_correct_scripts_pass(shell, body, says):
    section = assert_passed(parity(shell, 2, body), says=says)
    assert section["compared_parameters"] == section["model_parameters"] >= 114


@slow
def test_batch_norm_within_a_compiled_function(shell):
    body = """
        model = mlp(nn.BatchNorm1d(10))
        forward = torch.compile(lambda x: model(x), backend="eager")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        forward(batch(0)).square().mean().backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)
        optimizer.step()
    """
    assert_passed(parity(shell, 2, body), says="one pass for each of their 2 shares")


@slow
def test_a_bug_shows_through_the_replay(shell):
    body = f"""
        model = mlp(nn.Dropout(0.5))
        torch.manual_seed(rank)
        train(model, {PER_GPU}, fix=lambda: [dist.all_reduce(p.grad) for p in model.parameters()])
    """
    finding = parity(shell, 2, body).finding("parity-mismatch", [0, 1])
    assert "2.0 times the reference" in finding["message"]


@slow
@pytest.mark.parametrize("tokens", ["total", "total.item()"])
def test_shares_that_are_weighed_by_their_tokens(shell, tokens):
    body = f"""
        def loss(y):
            labels = torch.randint(4, (len(y),), device="cuda")
            labels[: 1 + 3 * rank] = -100
            dist.all_reduce(total := (labels >= 0).sum())
            return F.cross_entropy(y, labels, reduction="sum") * size / {tokens}
        train(DDP(mlp(nn.BatchNorm1d(10))), {PER_GPU}, loss)
    """
    assert_passed(parity(shell, 2, body), says="numbers of tokens")


@slow
def test_a_teacher_gets_the_ranks_data_too(shell):
    body = f"""
        teacher = mlp(seed=1).requires_grad_(False)
        def data(step):
            global target
            target = teacher(x := ({PER_GPU})(step)).softmax(1)
            return x
        train(DDP(mlp()), data, lambda y: F.cross_entropy(y, target))
    """
    assert_passed(parity(shell, 2, body), says="the ranks' data")


@slow
def test_what_a_script_detaches_is_not_taken_for_data(shell):
    body = f"""
        train(DDP(mlp()), {PER_GPU}, lambda y: (y * (size * y.detach())).mean())
    """
    parity(shell, 2, body).finding("parity-mismatch", [0, 1])


@slow
def test_a_schedule_that_follows_the_length_of_an_epoch(shell):
    body = """
        model, steps = DDP(mlp()), 8 // size
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
        for step in range(steps):
            optimizer.zero_grad()
            (model(batch(step, rank, 4)).square().mean() * ((step + 1) / steps)).backward()
            optimizer.step()
            schedule.step()
    """
    assert_passed(parity(shell, 2, body))


@slow
def test_a_metric_gets_the_ranks_labels(shell):
    body = """
        def loss(y):
            labels = torch.randint(4, (24 // size,), device="cuda")
            total = F.cross_entropy(y, labels)
            print((y.argmax(1) == labels).sum())
            return total
        train(DDP(mlp(nn.BatchNorm1d(10), seed=rank)), loss=loss)
    """
    assert_passed(parity(shell, 2, body))


@slow
@pytest.mark.parametrize(
    "labels", ["(labels % 4).chunk(size)[0]", "torch.where(labels < 9, -100, 1).chunk(size)[rank]"]
)
def test_dropout_does_not_hide_what_one_global_batch_shows(shell, labels):
    body = f"""
        labels = torch.arange(24, device="cuda") * 7 // 9
        train(DDP(mlp(nn.Dropout(0.1))), loss=lambda y: F.cross_entropy(y, {labels}))
    """
    parity(shell, 2, body).finding("parity-mismatch", [0, 1])


@slow
def test_a_loss_that_spans_ranks(shell):
    body = f"""
        import torch.distributed.nn.functional as differentiable
        def loss(y):
            labels = torch.arange(len(y), device="cuda") + rank * len(y)
            return F.cross_entropy(y @ torch.cat(differentiable.all_gather(y)).T, labels)
        train(DDP(mlp()), {PER_GPU}, loss)
    """
    assert_passed(parity(shell, 2, body), says="joined into one")


@slow
def test_dropout_is_switched_off_in_a_split_model(shell):
    body = """
        from torch.distributed.tensor import parallel, init_device_mesh
        plan = {"0": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
        mesh = init_device_mesh("cuda", (size,))
        model = parallel.parallelize_module(mlp(nn.Dropout()), mesh, plan)
        train(model, lambda step: batch(step, 0, 1))
    """
    assert_passed(parity(shell, 2, body), says="Dropout was switched off")


@slow
def test_replicas_are_still_checked_with_dropout(shell):
    body = """
        model = mlp(nn.Dropout())
        torch.manual_seed(rank)
        train(model, lambda step: batch(step, 0, 1))
    """
    finding = parity(shell, 2, body).finding("replica-divergence", [0, 1])
    assert "With dropout switched off they agree" in finding["message"]


@slow
def test_noise_from_a_generator_of_its_own_is_no_mismatch(shell):
    body = f"""
        class Noise(nn.Module):
            generator = torch.Generator().manual_seed(rank)
            def forward(self, x):
                return x + torch.randn(x.shape, generator=self.generator).cuda()
        train(DDP(mlp(Noise())), {PER_GPU})
    """
    assert_not_comparable(parity(shell, 2, body), "could not be replayed")


@slow
def test_a_loss_scaler_that_overflows_only_on_the_ranks(shell):
    body = """
        model = DDP(mlp())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        scaler = torch.amp.GradScaler(init_scale=2**22)
        for step in range(8):
            with torch.autocast("cuda", torch.float16):
                loss = model(batch(step)).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    """
    assert_passed(parity(shell, 4, body), says="found an overflow")


@slow
def test_later_runs_do_not_resume_from_the_first(shell):
    body = """
        model = mlp()
        if os.path.exists("out/model.pt"):
            model.load_state_dict(torch.load("out/model.pt", "cpu"))
        train(DDP(model))
        if rank == 0:
            os.makedirs("out", exist_ok=True)
            torch.save(model.state_dict(), "out/model.pt")
    """
    assert_passed(parity(shell, 2, body))
    assert [path.name for path in (shell.folder / "out").iterdir()] == ["model.pt"]
    assert_passed(parity(shell, 2, body))  # all runs resume from the same weights


@slow
def test_nor_from_what_it_has_saved_through_a_file_object_or_safetensors(shell):
    body = """
        from safetensors.torch import load_file, save_file
        model = mlp()
        if os.path.exists("model.safetensors"):
            model.load_state_dict(load_file("model.safetensors"))
        if os.path.exists("latest"):
            model.load_state_dict(torch.load("latest", "cpu"))
        train(DDP(model))
        if rank == 0:
            {}
    """
    for name, save in {
        "model.safetensors": "save_file(model.state_dict(), 'model.safetensors')",
        "latest": "with open('latest', 'wb') as file: torch.save(model.state_dict(), file)",
    }.items():
        assert_passed(parity(shell, 2, body.format(save)))
        (shell.folder / name).unlink()


@slow
def test_parameters_that_are_never_initialized(shell):
    body = """
        model = mlp()
        model[0].bias = nn.Parameter(torch.empty(10, device="cuda"))
        train(DDP(model))
    """
    outcome = parity(shell, 2, body)
    assert_passed(outcome, says="uninitialized memory in 1 tensor, such as 0.bias")
    assert "never initialized" in outcome.err


@slow
def test_a_script_that_wants_two_gpus(shell):
    assert_passed(parity(shell, 2, "torch.cuda.device_count() < 2 or train(DDP(mlp()))"))


@slow
def test_a_script_that_spawns_its_ranks(shell):
    script = shell.write("""
        def main(rank, size, data):
            torch.cuda.set_device(rank)
            dist.init_process_group("nccl", rank=rank, world_size=size)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2).cuda())
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            model(data.chunk(size)[rank].cuda()).square().mean().backward()
            optimizer.step()

        if __name__ == "__main__":
            size = torch.cuda.device_count()
            torch.multiprocessing.spawn(main, (size, torch.randn(8, 4)), size)
    """)
    section = assert_passed(shell.call("manyrank", "parity", "-n", 2, script))
    assert "the ranks' data" not in " ".join(section["rests_on"])


LAST_STAGE_DIVIDES = """
    last = size > 1 and rank % 2
    shares, model = max(size // 2, 1), mlp(nn.BatchNorm1d(10))
    groups = [dist.new_group(list(range(stage, size, 2))) for stage in range(min(size, 2))]
    own = model if size == 1 else model[3:] if last else model[:3]
    class Stage(nn.Module):
        def forward(self, x, hidden=None):
            return self.layers(x if hidden is None else hidden)
    stage, optimizer = Stage(), torch.optim.SGD(own.parameters(), 0.1)
    stage.layers, x = own, batch(0, rank // 2, shares)
    if last:
        dist.recv(hidden := torch.empty(len(x), 10, device="cuda"), rank - 1)
    y = stage(x, hidden.requires_grad_()) if last else stage(x)
    if last or size == 1:
        (y.square().sum() / (24 // shares)).backward()
    if last:
        dist.send(hidden.grad, rank - 1)
    elif size > 1:
        dist.send(y.detach(), rank + 1)
        dist.recv(gradient := torch.empty_like(y), rank + 1)
        y.backward(gradient)
    for parameter in own.parameters():
        dist.all_reduce(parameter.grad, dist.ReduceOp.{}, groups[rank % 2])
    optimizer.step()
"""


@slow
def test_a_divisor_that_only_the_last_stage_has_is_counted_anew(shell):
    assert_passed(parity(shell, 4, LAST_STAGE_DIVIDES.format("AVG")), says="their 2 shares")
    finding = parity(shell, 4, LAST_STAGE_DIVIDES.format("SUM")).finding("parity-mismatch", [0, 2])
    assert "2.0 times the reference" in finding["message"]
