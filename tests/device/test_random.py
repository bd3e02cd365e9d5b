"""Random numbers are an H100's. The slow tests need the CUDA toolkit's headers, but no GPU."""

import ctypes
import os
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from manyrank.build.extension import find_compiler

SEED, OFFSET = 0x1234_5678_9ABC, 400
MOST_THREADS = 132 * 2048
KINDS = {
    "words": torch.uint32,
    "uniform": torch.float32,
    "uniform double": torch.float64,
    "normal": torch.float32,
    "normal double": torch.float64,
}
# The second takes every slot of the first round, and some of the next.
SIZES = [1001, 4 * MOST_THREADS + 1001]


def offset():
    return torch.cuda.default_generators[0].get_offset()


@pytest.fixture(autouse=True)
def seeded():
    torch.cuda.init()
    torch.manual_seed(SEED)
    torch.cuda.default_generators[0].set_offset(OFFSET)


def test_normals_are_those_that_real_gpus_print():
    torch.manual_seed(0)
    printed = [-0.9247, -0.4253, -2.6438, 0.1452, -0.1209, -0.5797, -0.6229, -0.3284]
    assert torch.randn(8, device="cuda").tolist() == pytest.approx(printed, abs=6e-5)


@pytest.mark.parametrize(
    ("draw", "words"),
    [
        (lambda: torch.rand(0, device="cuda"), 0),
        (lambda: torch.rand(4 * MOST_THREADS, device="cuda"), 4),
        (lambda: torch.rand(4 * MOST_THREADS + 1, device="cuda"), 8),
        (lambda: torch.rand(2 * MOST_THREADS + 1, device="cuda", dtype=torch.float64), 8),
        (lambda: torch.full((5,), 0.5, device="cuda").bernoulli(), 12),
        (lambda: F.dropout(torch.ones(5, device="cuda"), 0.5), 4),
    ],
)
def test_the_offset_grows_by_four_for_each_round(draw, words):
    draw()
    assert offset() == OFFSET + words


def test_a_transposed_tensor_is_filled_in_the_order_of_its_memory():
    transposed = torch.empty(3, 5, device="cuda").t().uniform_()
    torch.cuda.default_generators[0].set_offset(OFFSET)
    assert torch.equal(transposed.t(), torch.rand(3, 5, device="cuda"))


def test_dropout_scales_what_it_keeps_and_its_gradient():
    x = torch.full((64, 64), 3.0, device="cuda", requires_grad=True)
    y = F.dropout(x, 0.25)
    y.sum().backward()
    assert y.unique().tolist() == [0, 4]
    torch.testing.assert_close(x.grad * 3, y)
    assert y.count_nonzero().item() == pytest.approx(0.75 * 4096, abs=150)


@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (lambda x: x.normal_(0, -1), "std >= 0"),
        (lambda x: x.uniform_(2, 1), "from=2 > to=1"),
        (lambda x: x.long().normal_(), "not implemented for 'Long'"),
        (lambda x: (x + 2).bernoulli(), "probabilities in"),
        (lambda x: x.uniform_(generator=torch.Generator()), "'cuda' device type for generator"),
    ],
)
def test_bad_arguments_are_refused(draw, cause):
    with pytest.raises(RuntimeError, match=cause):
        draw(torch.zeros(3, device="cuda"))


@pytest.fixture(scope="module")
def curand(tmp_path_factory):
    """Gives cuRAND's draws by thread, round and slot."""
    library = tmp_path_factory.mktemp("curand") / "reference.so"
    headers = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
    source = Path(__file__).with_name("curand_reference.cpp")
    flags = ["-O1", "-shared", "-fPIC", f"-isystem{headers}", f"-isystem{headers / 'cccl'}"]
    subprocess.run([*find_compiler(), *flags, source, "-o", library], check=True)

    def draws(kind, threads, rounds):
        out = torch.empty(threads, rounds, 16 // KINDS[kind].itemsize, dtype=KINDS[kind])
        state = ctypes.c_uint64(SEED), ctypes.c_uint64(OFFSET)
        where = ctypes.c_void_p(out.data_ptr())
        ctypes.CDLL(library).draw(list(KINDS).index(kind), *state, threads, rounds, where)
        return out

    return draws


def threads_for(size):
    return min(-(-size // 256) * 256, MOST_THREADS)


def by_slots(draws, size):
    return draws.permute(1, 2, 0).flatten()[:size]


@pytest.mark.slow
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("kind", ["uniform", "uniform double", "normal", "normal double"])
def test_reals_equal_curands(curand, kind, size):
    draw, tolerance = (torch.rand, 0) if "uniform" in kind else (torch.randn, 20)
    ours = draw(size, device="cuda", dtype=KINDS[kind]).cpu()
    theirs = by_slots(curand(kind, threads_for(size), 3), size)
    if "uniform" in kind:
        theirs[theirs == 1] = 0
    atol = tolerance * torch.finfo(KINDS[kind]).eps
    torch.testing.assert_close(ours, theirs, rtol=0, atol=atol)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_narrow_uniforms_are_rounded_from_float32_and_stay_below_one(curand, dtype):
    rounded = by_slots(curand("uniform", threads_for(50_000), 1), 50_000).to(dtype)
    assert (rounded == 1).any()
    assert torch.equal(torch.rand(50_000, device="cuda", dtype=dtype).cpu(), rounded % 1)


@pytest.mark.slow
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("span", [1000, 2**40])
def test_integers_equal_curands(curand, span, size):
    words = curand("words", threads_for(size), 3).long()
    if span >= 2**28:  # two words make a number, of which a power of two keeps the low bits
        words = words[..., 0::2] % 2**31 * 2**32 + words[..., 1::2]
    ours = torch.randint(-5, span - 5, (size,), device="cuda").cpu()
    assert torch.equal(ours, by_slots(words, size) % span - 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "size", "vector"),
    [
        (torch.float32, SIZES[1], 1),
        (torch.float32, 1002, 2),
        (torch.float32, SIZES[1] - 1, 4),
        (torch.float64, 1000, 2),
        (torch.bfloat16, 8 * MOST_THREADS + 1000, 8),
    ],
)
def test_dropout_masks_follow_the_vector_size(curand, dtype, size, vector):
    kept = curand("uniform", threads_for(size), 4) < 0.75
    if vector == 1:
        theirs = by_slots(kept, size)
    else:
        vectors = kept.flatten(1).unflatten(1, (-1, max(vector, 4)))[..., :vector]
        theirs = vectors.transpose(0, 1).flatten()[:size]
    ours = F.dropout(torch.ones(size, device="cuda", dtype=dtype), 0.25) != 0
    assert torch.equal(ours.cpu(), theirs)


@pytest.mark.slow
def test_bernoulli_and_exponential_transform_curands_uniforms(curand):
    draws, chances = curand("uniform", 1024, 1), torch.linspace(0, 1, 1001)

    def drawn(draw):
        torch.cuda.default_generators[0].set_offset(OFFSET)
        return draw(chances.cuda()).cpu()

    assert torch.equal(drawn(torch.bernoulli), (draws.flatten()[:1001] <= chances).float())
    assert torch.equal(drawn(lambda x: x.bernoulli_(0.25)), (by_slots(draws, 1001) < 0.25).float())
    torch.testing.assert_close(drawn(lambda x: x.exponential_(2)), -by_slots(draws, 1001).log() / 2)
