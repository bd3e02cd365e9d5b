"""Hugging Face's `kernels` package, which replaces layers with downloads that need a GPU."""

import pytest


@pytest.mark.slow
def test_a_model_on_a_gpu_keeps_its_own_layers(shell):
    body = """
    import kernels, pytest

    @kernels.use_kernel_forward_from_hub("Double")
    class Double(torch.nn.Module):
        def forward(self, x):
            return 2 * x

    layer = kernels.LayerRepository(repo_id="nobody/nothing", layer_name="Double", version=1)
    model = torch.nn.Sequential(Double(), torch.nn.PReLU()).cuda()
    with kernels.use_kernel_mapping({"Double": {"cuda": layer, "cpu": layer}}):
        for device in (None, "cuda", torch.device("cuda")):
            model = kernels.kernelize(model, mode=kernels.Mode.TRAINING, device=device)
            print(model(ones(1)).item())
        with pytest.raises(TypeError, match="moed"):
            kernels.kernelize(model, moed=kernels.Mode.TRAINING)
        try:
            kernels.kernelize(model.cpu(), mode=kernels.Mode.TRAINING)
        except ValueError as error:
            print("offline mode" in str(error))
    """
    outcome = shell.call("manyrank", "run", "-n", 1, shell.write(body), HF_HUB_OFFLINE="1").clean()
    assert outcome.out.split() == ["2.0", "2.0", "2.0", "True"]
    assert outcome.err.count("left the model's PyTorch layers in place") == 1


def test_a_programs_own_module_of_that_name_is_left_alone(shell):
    (shell.folder / "kernels.py").write_text("def kernelize(model, device):\n    return 7\n")
    outcome = shell.run(1, "import kernels; print(kernels.kernelize(ones(1), device='cuda'))")
    assert (outcome.clean().out, outcome.report["notices"]) == ("7\n", [])
