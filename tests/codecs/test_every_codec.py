"""What must hold for every codec."""

import subprocess
import sys

import pytest
import torch

from paceline.codecs import CODECS, as_codec, decoding, formats, kernels, plain
from paceline.codecs.base import Context
from paceline.comm.coded.slices import slices
from paceline.coordinator import spec
from paceline.errors import UsageError
from paceline.state import tree

from .rows import AWKWARD, LATE, ROWS, decoded, encoder_for, noise, sent

every = pytest.mark.parametrize("text", ROWS)
remembering = pytest.mark.parametrize("text", [t for t in ROWS if as_codec(t)._remembers])
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


def test_each_codec_has_a_row_and_describes_its_options():
    kinds = {name: kind for name, kind in CODECS.items() if not kind._collective}
    assert {as_codec(text).name for text in ROWS} == set(kinds)
    assert all(meaning for kind in kinds.values() for _, meaning in spec.describe(kind))
    assert all(as_codec(str(as_codec(text))) == as_codec(text) for text in ROWS)


def test_options_need_neither_torch_nor_numba():
    code = "import sys, paceline.codecs; sys.exit('torch' in sys.modules or 'numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "text",
    [
        "fixed:bits=1",
        "fixed:bits=17",
        "fixed:rounding=up",
        "quantize:bits=3",
        "1bit:block=0",
        "1bit:block=12",
        "top-k:ratio=0",
        "top-k:ratio=99",
        "top-k:values=int4",
        "threshold:theta=-1",
        "threshold:reply=0",
        "threshold:relative=-1",
        "strom:theta=0",
        "strom:relative=-1",
        "strom:reply=2",
        "dgc:ratio=0",
        "dgc:warmup=-1",
    ],
)
def test_a_bad_option_is_refused_by_name(text):
    with pytest.raises(UsageError, match=text.partition("=")[0]):
        as_codec(text)


@every
def test_awkward_tensors_stay_finite_and_untouched(text, device):
    for name, original in AWKWARD.items():
        gradient = original.to(device, copy=True)
        encoder = encoder_for(text, gradient)
        for nesterov in (False, False, True):
            result = sent(encoder, gradient, 1.0, Context(10**6, 0.9, nesterov))
            assert result.isfinite().all(), name
            assert name != "zeros" or not result.any()
        for state in (getattr(encoder, key, None) for key in ("residual", "velocity")):
            assert state is None or state.isfinite().all(), name
        assert torch.equal(gradient.cpu(), original), name


@every
def test_a_single_entry_is_sent(text, device):
    gradient = torch.tensor([3.0], device=device)
    assert sent(encoder_for(text, gradient), gradient).item() >= 1.5


@remembering
def test_what_was_sent_and_what_is_saved_up_add_up_to_the_gradients(text, device):
    for name, gradient in AWKWARD.items():
        gradient = gradient.to(device)
        encoder, factors = encoder_for(text, gradient), [0.125, -0.0625, 0.25, 0.03125]
        total = sum(sent(encoder, gradient, factor) for factor in factors)
        total += encoder.residual.view(gradient.shape)
        slack = 1e-6 * plain.peak(gradient.view(-1)) + 1e-44
        assert torch.allclose(total, gradient.double() * sum(factors), rtol=0, atol=slack), name


@every
@pytest.mark.parametrize("dtype", DTYPES)
def test_neither_strides_nor_type_change_what_arrives(text, dtype, device):
    gradient = noise(6, 5, 3, 4).bfloat16().float().to(device)  # exact in every type
    start = noise(6, 5, 3, 4, seed=1).to(device, dtype)
    expected = sent(encoder_for(text, gradient), gradient, 0.5)
    like = torch.empty(4, 3, 5, 6, dtype=dtype, device=device).permute(3, 2, 1, 0)
    strided = gradient.to(dtype, memory_format=torch.channels_last).requires_grad_()
    payload = encoder_for(text, like).encode(strided, 0.5, LATE)
    for out in (start.clone(), like.copy_(start), start.to(memory_format=torch.channels_last)):
        decoding.add(payload, out.requires_grad_(), -2.0)
        assert torch.allclose(out.double(), start - 2 * expected, torch.finfo(dtype).eps, 1e-6)


@every
def test_float64_beyond_the_range_of_float32_saturates(text, device):
    gradient = (noise(100).double() * 1e300).to(device)
    assert sent(encoder_for(text, gradient), gradient).isfinite().all()


@every
@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_replies_bring_a_difference_of_any_scale_to_zero(text, scale, device):
    wanted = (noise(150) * scale).to(device)
    held = torch.zeros_like(wanted)
    encoder = as_codec(text)._reply_encoder(held, 0, 8)
    first = encoder.encode(wanted, 1.0, LATE)
    for _ in range(100):
        decoding.add(encoder.encode(wanted - held, 1.0, LATE), held, 1.0)
        if (wanted - held).abs().max() < 1e-3 * scale:
            break
    else:
        pytest.fail("the difference has not gone")
    assert encoder.encode(wanted, 1.0, LATE) == first, "it remembers"


@every
def test_the_reply_about_weights_that_have_diverged_can_be_read(text, device):
    difference = noise(300).to(device)
    difference[::7], difference[1::50] = torch.nan, torch.inf
    sent(as_codec(text)._reply_encoder(difference, 0, 2), difference)


@every
def test_the_same_seed_gives_the_same_payloads(text, device):
    gradient = noise(500).to(device)
    one, other = encoder_for(text, gradient, 7), encoder_for(text, gradient, 7)
    for _ in range(3):
        assert one.encode(gradient, 0.3, LATE) == other.encode(gradient, 0.3, LATE)


@every
@pytest.mark.parametrize("stop", [0, 3])
def test_a_restored_encoder_goes_on_with_the_same_payloads(text, stop, device):
    def payloads(encoder, steps):
        return [encoder.encode(gradients[i], 0.3, Context(50 * i, 0.9)) for i in steps]

    gradients = noise(6, 7, 73).to(device)
    first, second = encoder_for(text, gradients[0], 7), encoder_for(text, gradients[0], 8)
    payloads(first, range(stop))
    state = tree.decode(tree.encode(first.state()))
    before = tree.digest(state)
    second.restore(state)
    assert payloads(second, range(stop, 6)) == payloads(first, range(stop, 6))
    assert tree.digest(state) == before, "it has not made a copy"


@pytest.mark.parametrize("text", [t for t in ROWS if as_codec(t)._sliceable])
@pytest.mark.parametrize("workers", [3, 7])
def test_the_slices_of_payloads_make_up_the_whole(text, workers):
    tensors = dict(enumerate(AWKWARD.values()))
    payloads = {i: encoder_for(text, g).encode(g, 1.0, LATE) for i, g in tensors.items()}
    sums = {index: torch.zeros_like(gradient) for index, gradient in tensors.items()}
    for stretches in slices(tensors, workers):
        assert len({index for index, _, _ in stretches}) == len(stretches)
        for stretch in stretches:
            index, start, stop = stretch
            assert stop - start <= max(1024, tensors[index].numel() / workers + 128)
            part = formats.cut(payloads[index], tensors[index].numel(), start, stop)
            decoding.add(part, stretch.of(sums), 1.0)
    for index, gradient in tensors.items():
        assert torch.equal(sums[index].double(), decoded(payloads[index], gradient))


def history(text, gradient):
    codec = as_codec(text)
    encoder, replier = codec._encoder(gradient, 0), codec._reply_encoder(gradient, 0, 3)
    contexts = [Context(0, 0.9), Context(50, 0.9), Context(200, 0.8, True), Context(200, 0.8, True)]
    payloads = [encoder.encode(gradient * (-0.5) ** i, 0.7, c) for i, c in enumerate(contexts)]
    return [*payloads, replier.encode(gradient, 0.7, LATE)]


@pytest.mark.parametrize("text", [text for text in ROWS if text != "fixed"])  # its chances differ
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_kernels_encode_as_plain_torch_does(text, place, monkeypatch):
    tensors = AWKWARD | {"long": noise(70_001)}
    fused = {name: history(text, gradient) for name, gradient in tensors.items()}
    monkeypatch.setattr(kernels, "choose", lambda family, tensor: plain)
    for name, gradient in tensors.items():
        twins = history(text, gradient.to(place))
        if "1bit" not in text and "sign" not in text:
            assert twins == fused[name], name
            continue
        for step in (0, -1):  # means are summed in another order, which may later flip a sign
            one, other = decoded(twins[step], gradient), decoded(fused[name][step], gradient)
            assert torch.allclose(one, other, rtol=1e-5, atol=1e-44), name


@every
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_kernels_decode_to_the_bits_of_plain_torch(text, place, monkeypatch):
    cases = []
    for gradient in AWKWARD.values():
        payload = encoder_for(text, gradient).encode(gradient, 0.9, LATE)
        for dtype, alpha in [(torch.float32, -0.3), *((dtype, 1.0) for dtype in DTYPES)]:
            start = (gradient * -0.37).to(dtype)
            decoding.add(payload, expected := start.clone(), alpha)
            cases.append((payload, start.to(place), alpha, expected))
    monkeypatch.setattr(kernels, "choose", lambda family, tensor: plain)
    for payload, out, alpha, expected in cases:
        decoding.add(payload, out, alpha)
        assert torch.equal(*(t.cpu().view(-1).view(torch.uint8) for t in (out, expected)))
