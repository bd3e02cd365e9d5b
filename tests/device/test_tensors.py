import copy
import io
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from manyrank.torch_compat import native


def test_tensors_say_cuda_and_follow_the_current_device():
    assert torch.cuda.is_available()
    assert torch.accelerator.current_accelerator().type == "cuda"
    with torch.cuda.device(1):
        assert torch.ones(2, device="cuda").device == torch.device("cuda:1")
        seen = []
        thread = threading.Thread(target=lambda: seen.append(torch.cuda.current_device()))
        thread.start()
        thread.join()
        assert seen == [0]
    assert torch.ones(2).cuda().device == torch.device("cuda:0")


@pytest.mark.parametrize("other", ["cuda:1", "cpu"])
def test_devices_do_not_mix(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device=other)


def test_numbers_and_indices_may_stay_on_the_cpu():
    x = torch.arange(3.0, device="cuda")
    assert (x * torch.tensor(2.0))[torch.tensor([2, 0])].tolist() == [4, 0]


def test_what_cuda_refuses_is_refused():
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device="cuda:2")
    with pytest.raises(TypeError, match="numpy"):
        torch.ones(1, device="cuda").numpy()
    integers = torch.ones(2, 2, dtype=torch.int64, device="cuda")
    with pytest.raises(NotImplementedError, match="Long"):
        integers @ integers


def test_views_share_memory_and_overlap_is_noticed():
    x = torch.zeros(4, device="cuda")
    x.view(2, 2)[1].add_(1)
    assert x.tolist() == [0, 0, 1, 1]
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].add_(x[:-1])


def test_out_and_resize_grow_the_storage():
    out = torch.empty(0, device="cuda:1")
    torch.cat([torch.ones(300, device="cuda:1")] * 2, out=out)
    assert out.resize_(5000)[:600].sum().item() == 600
    assert out.untyped_storage().device == torch.device("cuda:1")


def test_a_freed_storage_raises_and_does_not_crash():
    x = torch.ones(8, device="cuda")
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        x + 1
    x.untyped_storage().resize_(32)
    assert x.fill_(2).sum().item() == 16


def test_fresh_memory_is_nan():
    assert torch.empty(100, device="cuda").isnan().all()


def test_ops_report_the_bytes_they_read_and_write():
    x, y = torch.ones(2, 8, device="cuda"), torch.ones(4, device="cuda")
    stream, made = torch.cuda.Stream(), []

    def body():
        y.add_(x[1, 2:6])
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            made.append(y.neg())
        stream.synchronize()

    assert native().accesses_during(body) == [
        ("aten::add_", 0, y.data_ptr(), 16, True),
        ("aten::add_", 0, x.data_ptr() + 40, 16, False),
        ("aten::neg", stream.stream_id, y.data_ptr(), 16, False),
        ("aten::neg", stream.stream_id, made[0].data_ptr(), 16, True),
    ]


def test_save_and_load():
    saved = io.BytesIO()
    torch.save({"x": torch.arange(6.0, device="cuda:1")[2:]}, saved)
    for location, device in ((None, "cuda:1"), ("cpu", "cpu"), ({"cuda:1": "cuda:0"}, "cuda:0")):
        saved.seek(0)
        x = torch.load(saved, map_location=location)["x"]
        assert (str(x.device), x.tolist()) == (device, [2, 3, 4, 5])


def test_deepcopy_makes_new_memory():
    x = torch.ones(3, device="cuda:1")
    twin = copy.deepcopy(x)
    x.zero_()
    assert (twin.device, twin.tolist()) == (x.device, [1, 1, 1])


def test_a_custom_op_with_a_cpu_kernel_runs():
    @torch.library.custom_op("tests::double", mutates_args=(), device_types="cpu")
    def double(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy() * 2)

    result = double(torch.ones(2, device="cuda:1"))
    assert (str(result.device), result.tolist()) == ("cuda:1", [2, 2])


MODELS = {
    "lstm": (lambda: nn.LSTM(6, 5, 2), (4, 3, 6)),
    "gru": (lambda: nn.GRU(6, 5), (4, 3, 6)),
    "conv": (lambda: nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.BatchNorm2d(3)), (4, 2, 6, 6)),
    "rms_norm": (lambda: nn.RMSNorm((3, 6)), (4, 3, 6)),
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0), (4, 3, 8)),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_training_matches_the_cpu(name, kind):
    make, shape = MODELS[name]
    trained = []
    for device in ("cpu", "cuda:1"):
        torch.manual_seed(0)
        model, x = make().to(device, torch.float64), torch.randn(shape).to(device, torch.float64)
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3, **{kind: True})
        for _ in range(3):
            optimizer.zero_grad()
            y = model(x)
            (y[0] if isinstance(y, tuple) else y).sin().sum().backward()
            optimizer.step()
        trained.append([parameter.cpu() for parameter in model.parameters()])
    assert_close(*trained)


def test_fused_attention_is_cudas_op_and_has_its_layout():
    q = torch.randn(2, 3, 5, 8, device="cuda", requires_grad=True)
    out = F.scaled_dot_product_attention(q, q, q)
    assert "EfficientAttention" in out.grad_fn.name()
    assert out.transpose(1, 2).is_contiguous()
    assert_close(out, (q @ q.mT / 8**0.5).softmax(-1) @ q)


def test_backward_runs_on_the_calling_thread():
    x, threads = torch.ones(1, device="cuda", requires_grad=True), []
    x.register_hook(lambda grad: threads.append(threading.get_ident()))
    (x * 2).backward()
    assert threads == [threading.get_ident()]


def test_half_inputs_can_give_float_results():
    x = torch.randn(4, 4, device="cuda").half()
    assert_close(x.softmax(1, dtype=torch.float32), x.float().softmax(1))
    assert_close(torch.mm(x, x, out_dtype=torch.float32), x.float() @ x.float())


def test_a_histogram_of_integers():
    experts = torch.tensor([0, 3, 3, 1, 3], device="cuda", dtype=torch.int32)
    counts = experts.histc(bins=4, min=0, max=3)
    assert (counts.dtype, counts.tolist()) == (torch.int32, [1, 1, 0, 3])
