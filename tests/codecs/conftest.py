import pytest

from paceline.codecs import kernels, plain


@pytest.fixture(params=["kernels", "plain", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Where tensors live, once for each implementation."""
    if request.param == "plain":
        monkeypatch.setattr(kernels, "choose", lambda family, tensor: plain)
    return "cuda" if request.param == "cuda" else "cpu"
