"""The sampler for convolutions, against autograd on one row at a time."""

import pytest
import torch
from torch import nn

from secure_fed.privacy.samplers import row_gradients

ROWS = 5


def convolution(*sizes, bias=False, **options):
    return nn.Conv2d(*sizes, bias=bias, **options)


def batch(layer, views, memory_format=torch.channels_last):
    x = torch.randn(ROWS * views, layer.in_channels, 9, 12)
    backprops = torch.randn(layer(x).shape)
    return [values.contiguous(memory_format=memory_format) for values in (x, backprops)]


@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format], ids=str)
@pytest.mark.parametrize("views", [1, 2])
@pytest.mark.parametrize(
    "layer",
    [
        convolution(3, 5, 3, 1, 1),
        convolution(1, 1, 5, 1, "same"),
        convolution(4, 6, 1, 2),
        convolution(3, 4, 7, 2, 3),
        convolution(5, 3, (1, 5), (1, 2), (0, 2)),
        convolution(2, 3, (3, 2), (3, 1), (2, 0)),
        # These go to Opacus's own sampler, as all do on a GPU.
        convolution(3, 5, 3, 1, 1, bias=True),
        convolution(4, 6, 3, 2, 1, groups=2),
        convolution(3, 5, 3, 1, 2, dilation=2),
    ],
    ids=repr,
)
def test_each_wanted_row_gets_its_own_gradient(layer, views, memory_format):
    (x, backprops), wanted = batch(layer, views, memory_format), torch.tensor([0, 2, 3])
    found = row_gradients(layer, x, backprops, views, wanted)
    assert found.keys() == set(layer.parameters())
    for parameter, samples in found.items():
        rows = (slice(row * views, (row + 1) * views) for row in wanted.tolist())
        alone = [torch.autograd.grad(layer(x[row]), parameter, backprops[row])[0] for row in rows]
        torch.testing.assert_close(samples.float(), torch.stack(alone), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("views", [1, 2])
def test_not_one_bit_of_a_rows_gradient_depends_on_which_others_are_wanted(views):
    layer = convolution(3, 5, 3, 1, 1)  # 135 values, so the rows lie at every alignment
    x, backprops = batch(layer, views)
    of_all = row_gradients(layer, x, backprops, views, torch.arange(ROWS))[layer.weight]
    x[:views] = torch.nan
    for wanted in map(torch.tensor, ([1], [3], [2, 4], [1, 2, 3])):
        found = row_gradients(layer, x, backprops, views, wanted)[layer.weight]
        assert torch.equal(found, of_all[wanted])
