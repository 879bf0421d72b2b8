from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from paceline.comm.allreduce.wire import form_backend
from paceline.parallel import mail


@pytest.mark.parametrize("exact", [False, True])
def test_letters_of_any_size_arrive_whole_and_in_order(monkeypatch, exact):
    monkeypatch.setattr(mail, "_EXACT", exact or mail._EXACT)
    monkeypatch.setattr(mail, "_ENVELOPE", 256)
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as pool:
        backends = pool.map(
            lambda n: form_backend(store, n, 2, "127.0.0.1", mail.SOCKETS), range(2)
        )
        one, other = map(mail.Mail, backends)
        # Across the envelope's size, first by their tensors and then by their headers.
        letters = [("", [torch.arange(n, dtype=torch.uint8), torch.rand(2)]) for n in range(256)]
        letters += [("x" * n, [torch.rand(2)] * (n % 2)) for n in range(180, 260)]
        for letter in letters:
            one.post(1, "label", letter)
            other.post(0, "label", letter)
        for text, tensors in letters:
            for got in (other.take(0, "label"), one.take(1, "label")):
                assert got[0] == text
                assert [t.tolist() for t in got[1]] == [t.tolist() for t in tensors]
        one.drain()
        list(pool.map(mail.Mail.close, (one, other)))
    assert not any(thread.is_alive() for thread in (*one._threads, *other._threads))
