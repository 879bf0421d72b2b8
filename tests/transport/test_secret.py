import msgspec
import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from rich.pretty import pretty_repr
from transport.links import tls_file

from paceline.errors import UsageError
from paceline.net.secret import Secret, new_secret, read_secret

WORD = "correct horse battery staple"


@pytest.fixture(autouse=True)
def bare(monkeypatch, tmp_path):
    for name in "PACELINE_SECRET", "PACELINE_SECRET_FILE", "PACELINE_TLS":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def test_a_file_and_a_variable_give_the_same(monkeypatch, tmp_path):
    (tmp_path / "file").write_text(WORD + "\n")
    monkeypatch.setenv("PACELINE_SECRET_FILE", "file")
    assert read_secret("node1") == Secret(WORD.encode())
    monkeypatch.setenv("PACELINE_SECRET", WORD)
    with pytest.raises(UsageError, match="both set"):
        read_secret("node1")
    monkeypatch.delenv("PACELINE_SECRET_FILE")
    assert read_secret("node1") == read_secret("::1") == Secret(WORD.encode())


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "10.0.0.1", "fd00::1", "node1", ""])
def test_beyond_loopback_one_is_required(host):
    with pytest.raises(UsageError, match=r"needs a secret.*PACELINE_SECRET_FILE"):
        read_secret(host)


def test_on_loopback_each_user_has_a_private_one(monkeypatch, tmp_path):
    assert len({read_secret(host) for host in ("127.0.0.1", "127.0.0.2", "::1", "localhost")}) == 1
    (file,) = (tmp_path / "cache" / "paceline").iterdir()
    assert file.stat().st_mode & 0o777 == 0o600
    first = read_secret("::1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another"))
    assert read_secret("::1") != first
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    with pytest.raises(UsageError, match="no secret can be kept"):
        read_secret("::1")


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("PACELINE_SECRET", "hunter2", "under 16 characters"),
        ("PACELINE_SECRET_FILE", "/dev/null", "under 16 characters"),
        ("PACELINE_SECRET_FILE", "/dev/zero", "more than 4096 bytes"),
        ("PACELINE_SECRET_FILE", WORD, "cannot be read: No such file"),
    ],
)
def test_a_refusal_does_not_quote_it(monkeypatch, name, value, complaint):
    monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=complaint) as refusal:
        read_secret("127.0.0.1")
    assert value not in str(refusal.value)


def test_it_is_never_shown_but_reaches_a_child():
    secret = Secret(WORD.encode(), "tls.pem")
    assert "horse" not in f"{secret} {[secret]} {pretty_repr(secret)}"
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(secret), type=Secret) == secret
    assert secret.derive(b"a") == secret.derive(b"a") != secret.derive(b"b")
    assert secret.derive(b"a").tls == "tls.pem"


def test_the_tls_file_is_checked_at_once(monkeypatch, tmp_path):
    issued, other = (trustme.CA().issue_cert("machine.invalid") for _ in range(2))
    key, certificate = issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes()
    locked = serialization.load_pem_private_key(key, None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"password"),
    )
    monkeypatch.setenv("PACELINE_TLS", "tls.pem")
    with pytest.raises(UsageError, match="cannot be read"):
        new_secret()
    for content in b"", key, certificate, other.private_key_pem.bytes() + certificate:
        (tmp_path / "tls.pem").write_bytes(content)
        with pytest.raises(UsageError, match="must hold"):
            new_secret()
    (tmp_path / "tls.pem").write_bytes(locked + certificate)
    with pytest.raises(UsageError, match="has a password"):
        new_secret()
    assert tls_file(tmp_path / "tls.pem") == new_secret().tls == read_secret("::1").tls
