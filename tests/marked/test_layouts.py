"""Memory layouts in collectives: the words of the findings, and tensors that share memory."""

import pytest
import torch
import torch.distributed as dist

import manyrank

clean = pytest.mark.manyrank(2, fatal="warnings")


def image(start=0, memory_format=torch.channels_last, device="cuda"):
    x = torch.arange(start, start + 24.0, device=device).view(2, 3, 2, 2)
    return x.contiguous(memory_format=memory_format)


def finding_of(call, kind, ranks):
    with pytest.raises(manyrank.FindingError) as caught:
        manyrank.run(call, ranks=2)
    error = caught.value
    assert (error.kind, error.ranks) == (kind, ranks), str(error)
    assert {site["line"] for site in error.sites} == {call.__code__.co_firstlineno}
    return str(error)


@clean
def test_all_gather_keeps_the_values_of_a_channels_last_tensor(rank):
    gathered = [image(), image(memory_format=torch.contiguous_format)]
    dist.all_gather(gathered, image(100 * rank))
    assert [x.flatten().tolist() for x in gathered] == [list(range(24)), list(range(100, 124))]


def test_ranks_that_differ_in_memory_format_are_named():
    formats = [torch.channels_last, torch.contiguous_format]
    text = finding_of(
        lambda rank: dist.broadcast(image(0, formats[rank]), 0), "collective-mismatch", [0, 1]
    )
    assert "differ in memory layout" in text
    assert "an input has shape [2, 3, 2, 2] in channels_last" in text
    assert "an output is contiguous" in text


def test_a_strided_tensor_that_pytorch_does_not_check_is_reported():
    text = finding_of(
        lambda rank: dist.reduce_scatter_tensor(image()[0, 0], image()[:, 0]),
        "invalid-buffer",
        [0, 1],
    )
    assert "reduce_scatter: an input has shape [2, 2, 2] with strides [12, 6, 3]" in text


def test_reduce_scatter_of_a_list_loses_a_channels_last_result():
    text = finding_of(
        lambda rank: dist.reduce_scatter(image(), [image()] * 2), "invalid-buffer", [0, 1]
    )
    assert "never reaches its output" in text


@clean
def test_shapes_may_differ_where_the_order_of_elements_does_not(rank):
    x = image(0) if rank == 0 else torch.empty(2, 4, 3, device="cuda").transpose(1, 2)
    dist.recv(x, 0) if rank else dist.send(x, 1)
    assert x.flatten().tolist() == list(range(24))


@clean
def test_a_complex_tensor_is_checked_as_its_real_view():
    with pytest.raises(ValueError, match="contiguous"):
        dist.reduce(image().to(torch.complex64), 0)


@pytest.mark.parametrize("call", [dist.isend, dist.irecv])
@clean
def test_a_send_or_receive_must_be_dense(call, rank):
    for x in image()[:, 0], image()[0, 0, 0, 0].expand(3):
        with pytest.raises(ValueError, match="non-overlapping and dense"):
            call(x, 1 - rank)


@clean
def test_the_root_may_gather_over_its_input_and_scatter_its_output(rank):
    x, other = image(100 * rank), image(50)
    dist.gather(x, None if rank else [other, x])
    if rank == 0:
        assert (other.min().item(), x.min().item()) == (0, 100)
    y = image(7 * rank)
    dist.scatter(y, None if rank else [y, y])
    assert torch.equal(y.cpu(), image(device="cpu"))


def test_the_root_may_not_scatter_into_what_it_has_yet_to_send():
    text = finding_of(
        lambda rank: dist.scatter(x := image(), None if rank else [x + 1, x]), "invalid-buffer", [0]
    )
    assert "yet to send" in text
