"""Each codec against the rule of its paper."""

import math

import pytest
import torch
from codec_levels import nearest_levels

from paceline.codecs import as_codec, decoding, formats
from paceline.codecs.base import Context

from .rows import AWKWARD, LARGEST, LATE, encoder_for, noise, sent


def once(text, gradient, seed=0):
    return sent(encoder_for(text, gradient, seed), gradient)


def top(values, count):
    """A mask of the largest in magnitude, and of equal ones the first."""
    mask = torch.zeros_like(values, dtype=torch.bool)
    mask[values.abs().sort(descending=True, stable=True).indices[:count]] = True
    return mask


@pytest.mark.parametrize(("text", "error"), [("fp16", 2**-11), ("bf16", 2**-8)])
@pytest.mark.parametrize("scale", [1e-33, 1e-9, 1.0, 1e9, LARGEST])
def test_half_floats_keep_their_precision_at_any_scale(text, error, scale, device):
    gradient = (torch.logspace(-4, 0, 3000) * noise(3000).sign() * scale).to(device)
    assert ((once(text, gradient) - gradient).abs() <= error * gradient.double().abs()).all()


def test_fp16_keeps_denormals(device):
    gradient = (torch.arange(-2000, 2000).double() * 2.0**-149).float().to(device)
    assert torch.equal(once("fp16", gradient), gradient.double())


def test_fp16_rounds_as_ieee_half_does(device):
    grid = torch.arange(0x7800, dtype=torch.int16).view(torch.float16).float()
    middles = (grid[1:] + grid[:-1]) / 2
    gradient = torch.cat(
        [grid, -middles, middles.nextafter(grid[1:]), middles.nextafter(grid[:-1])]
    )
    assert torch.equal(once("fp16", gradient.to(device)).cpu(), gradient.half().double())


@pytest.mark.parametrize("bits", range(2, 17))
def test_fixed_point_errs_by_half_of_the_finest_step_that_fits(bits, device):
    for gradient in (noise(2051), noise(2050) * 1e-20, AWKWARD["denormal"]):
        gradient = gradient.to(device)
        peak = gradient.abs().max().item()
        step = 2.0 ** math.ceil(math.log2(peak / (2 ** (bits - 1) - 1)))
        encoder = encoder_for(f"fixed:bits={bits},rounding=nearest", gradient)
        assert torch.equal(sent(encoder, gradient), (gradient.double() / step).round() * step)
        assert len(encoder.encode(gradient, 1.0, LATE)) == 16 + math.ceil(len(gradient) * bits / 8)


def test_stochastic_rounding_is_unbiased_and_leaves_the_grid_alone(device):
    values = torch.tensor([127, -127, 0, 5, 0.25, -0.1, 3.5, 126.9], device=device)
    result = once("fixed", values.repeat(20_000, 1))
    assert (result[:, :4] == values[:4]).all()
    assert ((result - values).abs() < 1).all()
    assert torch.allclose(result.mean(0), values.double(), atol=4 * 0.5 / math.sqrt(20_000))


def test_stochastic_rounding_is_independent_across_workers_steps_and_entries(device):
    gradient = torch.full((20_000,), 100.5, device=device)
    one, other = encoder_for("fixed", gradient, 0), encoder_for("fixed", gradient, 1)
    draws = [sent(one, gradient), sent(one, gradient), sent(other, gradient)]
    draws += [draws[0].roll(1), draws[0].roll(1024)]
    assert (torch.stack(draws).corrcoef().cpu() - torch.eye(5)).abs().max() < 0.03


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_quantize_sends_the_nearest_level_of_each_block(bits, device):
    gradient = noise(4999) * (noise(4999, seed=1) + torch.arange(4999) // 300).exp()
    gradient[::9] = 0
    result = once(f"quantize:bits={bits}", gradient.to(device)).cpu()
    assert torch.equal(result, nearest_levels(gradient, bits).double())
    assert not result[::9].any()


@pytest.mark.parametrize(("bits", "least"), [(2, 0.1175), (4, 0.0095), (8, 4.15e-5)])
def test_quantize_errs_about_as_little_as_the_best_fixed_levels_for_normal_values(bits, least):
    """`least` is the error of the Lloyd-Max quantiser."""
    normal = noise(2**14)
    for gradient, times in ((normal, 1.4), (normal * (0.7 * noise(2**14, seed=1)).exp(), 2.2)):
        error = once(f"quantize:bits={bits}", gradient) - gradient
        assert error.square().sum() < times * least * gradient.square().sum()
    payload = encoder_for(f"quantize:bits={bits}", normal).encode(normal, 1.0, LATE)
    assert len(payload) == 16 + 2**14 * (bits + 1 / 8) / 8


@pytest.mark.parametrize("block", [8, 104, 8192])
def test_1bit_sends_the_two_means_of_each_block_and_so_keeps_its_sum(block, device):
    gradient = torch.cat([noise(block).abs(), -noise(block).abs(), noise(2 * block + 3)])
    gradient[-2] = 0
    result = once(f"1bit:block={block}", gradient.to(device)).cpu()
    for part, got in zip(gradient.double().split(block), result.split(block), strict=True):
        expected = torch.where(part >= 0, part[part >= 0].mean(), part[part < 0].mean())
        assert torch.allclose(got, expected, rtol=1e-5)
        assert got.sum().item() == pytest.approx(part.sum().item(), abs=1e-5 * block)


@pytest.mark.parametrize("outlier", [1000.0, -1000.0])
def test_1bit_sends_an_outlier_at_once_with_the_best_split_and_in_replies(outlier, device):
    gradient = noise(4000).to(device)
    gradient[5] = outlier
    usual, codec = once("1bit", gradient), as_codec("1bit:split=best")
    assert usual[5].abs() < 2
    for encoder in (codec._encoder(gradient, 0), as_codec("1bit")._reply_encoder(gradient, 0, 1)):
        result = sent(encoder, gradient)
        assert result[5] == outlier
        assert torch.equal(result[2048:], usual[2048:])


def test_threshold_sends_what_exceeds_it_in_magnitude(device):
    gradient = torch.tensor([0.5, -1.0, -1.25, 2.0, 0.25], device=device)
    encoder = encoder_for("threshold:theta=1", gradient)
    assert sent(encoder, gradient).tolist() == [0, 0, -1.25, 2, 0]
    assert sent(encoder, gradient).tolist() == [0, -2, -1.25, 2, 0]
    assert sent(encoder, gradient).tolist() == [1.5, 0, -1.25, 2, 0]


@pytest.mark.parametrize("scale", [2.0**-80, 1.0, 2.0**80])
@pytest.mark.parametrize("name", ["threshold", "strom"])
def test_the_default_threshold_follows_the_size_of_the_gradient(name, scale, device):
    encoder = encoder_for(f"{name}:relative=2", noise(999).to(device))
    saved = torch.zeros(999, dtype=torch.float64)
    for step in range(4):
        gradient = noise(999, seed=step) * (step + 1)
        theta = 2 * float(gradient.square().mean().sqrt())
        saved += gradient
        expected = (saved.abs() > theta) * (saved if name == "threshold" else theta * saved.sign())
        saved -= expected
        result = sent(encoder, (gradient * scale).to(device), -0.5).cpu() / (-0.5 * scale)
        assert expected.any() and torch.allclose(result, expected, rtol=1e-5)


def test_strom_soon_delivers_a_large_gradient_that_small_ones_follow(device):
    large = 1000 * noise(999).to(device)
    encoder = encoder_for("strom", large)
    total = sent(encoder, large)
    for step in range(1, 30):
        total += sent(encoder, noise(999, seed=step).to(device))
    assert (total - large).norm() < 0.02 * large.norm()


@pytest.mark.parametrize("text", ["threshold:theta=0", "top-k:ratio=1", "dgc:ratio=1,mask=true"])
def test_dropping_nothing_is_plain_sgd_even_with_masked_momentum(text, device):
    encoder = encoder_for(text, noise(99).to(device))
    for step in range(4):
        gradient = noise(99, seed=step).to(device)
        assert torch.equal(sent(encoder, gradient, 1.0, Context(step, 0.9)), gradient.double())


def misleading(seen, unseen):
    """Has other values just where the sample for 1% of its entries is taken."""
    gradient = noise(30_011) * unseen
    gradient[::32] = noise(938, seed=1) * seen
    return gradient


@pytest.mark.parametrize(
    "gradient",
    [noise(30_011), misleading(100, 1), misleading(1, 100), misleading(0, 1), noise(9000).round()],
)
def test_top_k_is_exact_whatever_the_sample_says(gradient, device):
    gradient = gradient.to(device)
    expected = gradient * top(gradient, math.ceil(len(gradient) / 100))
    assert torch.equal(once("top-k:ratio=0.01", gradient), expected.double())
    replier = as_codec("top-k:ratio=0.01")._reply_encoder(gradient, 0, 1)
    result = sent(replier, gradient)
    assert torch.equal(result, (gradient * top(gradient, int(result.count_nonzero()))).double())


def test_strom_fires_at_the_rate_of_the_gradient_and_at_most_once_a_step(device):
    gradient = torch.tensor([0.1, -0.3, 0.45, 0.0, 2.0], device=device)
    encoder = encoder_for("strom:theta=0.5", gradient)
    steps = torch.stack([sent(encoder, gradient) for _ in range(100)]).cpu()
    assert set(steps.unique().tolist()) == {-0.5, 0, 0.5}
    assert steps.mean(0).tolist() == pytest.approx([0.1, -0.3, 0.45, 0, 0.5], abs=0.006)


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("masks", [False, True])
def test_dgc_corrects_and_masks_momentum(nesterov, masks, device):
    u, v = torch.zeros(2, 5000, device=device)
    encoder = encoder_for(f"dgc:warmup=0,mask={masks}", u)
    for step in range(8):
        gradient = noise(5000, seed=step).to(device)
        h = gradient * 0.5
        u = 0.9 * (u + h) if nesterov else 0.9 * u + h
        v = v + (u + h if nesterov else u)
        mask = top(v, 50)
        result = sent(encoder, gradient, 0.5, Context(step, 0.9, nesterov))
        assert torch.equal(result, (v * mask).double())
        u, v = u * ~mask if masks else u, v * ~mask


@pytest.mark.parametrize("nesterov", [False, True])
def test_an_entry_that_dgc_never_masks_saves_up_the_steps_of_momentum_sgd(nesterov, device):
    weights = torch.zeros(40, device=device)
    buffer = torch.zeros_like(weights)
    encoder = encoder_for("dgc:warmup=0", weights)
    for step in range(10):
        gradient = noise(40, seed=step).to(device)
        gradient[0] = 1e6  # takes the one place
        encoder.encode(gradient, 1.0, Context(step, 0.9, nesterov))
        buffer = 0.9 * buffer + gradient
        weights -= gradient + 0.9 * buffer if nesterov else buffer
    assert torch.allclose(encoder.residual[1:], -weights[1:], atol=1e-4)


def test_a_velocity_without_gradients_never_settles_on_a_denormal(device):
    gradient = torch.tensor([1.0, 1e-35], device=device)
    encoder = encoder_for("dgc:warmup=0", gradient)
    for _ in range(30):
        encoder.encode(gradient, 1.0, Context(0, 0.9))
        gradient[1] = 0
    assert encoder.velocity[1] == 0


def test_dgc_warms_up_exponentially_from_a_quarter(device):
    gradient = noise(4096).to(device)
    encoder = encoder_for(f"dgc:ratio={1 / 1024},warmup=40", gradient)
    results = [sent(encoder, gradient, 1.0, Context(steps)) for steps in range(0, 60, 10)]
    assert [result.count_nonzero() for result in results] == [1024, 256, 64, 16, 4, 4]


@pytest.mark.parametrize("steps", [0, 30, 1000])
def test_the_reply_to_plain_steps_of_dgc_is_exact(steps, device):
    codec, change = as_codec("dgc"), torch.zeros(20_000, device=device)
    for worker in range(3):
        gradient = noise(20_000, seed=worker).to(device)
        payload = codec._encoder(change, worker).encode(gradient, 1.0, Context(steps, 0.9))
        decoding.add(payload, change, -0.1)
    reply = sent(codec._reply_encoder(change, 0, 3), change, 1.0, Context(steps + 1))
    assert torch.equal(reply, change.double())


@pytest.mark.parametrize("crowd", [0, 3000])  # many short gaps make 8 bits the cheaper
def test_gaps_of_any_length_arrive(crowd, device):
    gaps = torch.tensor([0] * crowd + [254, 255, 256, 510, 65534, 65535, 65536, 131070, 0])
    gradient = torch.zeros(int((gaps + 1).sum()))
    gradient[(gaps + 1).cumsum(0) - 1] = 2.0
    gradient = gradient.to(device)
    payload = encoder_for("threshold:theta=1", gradient).encode(gradient, 1.0, LATE)
    assert formats.parse(payload, len(gradient)).header.width == (8 if crowd else 16)
    decoding.add(payload, gradient, -1.0)
    assert not gradient.any()


@pytest.mark.parametrize(("text", "times"), [("dgc:ratio=0.001", 600), ("1bit", 30)])
def test_bytes_of_the_wide_mlp(text, times):
    pool = noise(2048 * 2048)
    tensors = [pool[:size] for size in (2048 * 784, 2048, 2048 * 2048, 2048, 10 * 2048, 10)]
    size = 200 + sum(len(encoder_for(text, each).encode(each, 1.0, LATE)) for each in tensors)
    assert sum(each.nbytes for each in tensors) >= times * size
