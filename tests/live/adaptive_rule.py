"""`adaptive` on flat vectors, as its module describes it. Only the order comes from the log."""

import copy
import math

import torch
from live import replaying
from torch.nn.utils import clip_grad_norm_, parameters_to_vector, vector_to_parameters


def replay(name, log):
    """Returns the final model, and K at each update as a real number."""
    (start,) = [event for event in log if event["event"] == "start"]
    case = replaying.build(name)
    (optimizer,), parameters = case.optimizers, list(case.model.parameters())
    clip, ahead = case.options.get("clip_norm"), start["options"]["look_ahead"]
    epochs = [list(case.loader) for _ in range(replaying.EPOCHS)]
    n, buffer = start["workers"], torch.zeros_like(parameters_to_vector(parameters)).detach()
    k, lag, seen, length, spread = max(1, n / 8), 0.0, 0, 0.0, 0.0
    block, last, in_block, ks, row = 0, None, 0, [], 0
    foreseen, foreseen_lag = buffer, lag  # as of the last lease, so they stand still at the end

    def served():
        weights = parameters_to_vector(parameters).detach()
        rates = {p: group["lr"] for group in optimizer.param_groups for p in group["params"]}
        rate = parameters_to_vector([torch.full_like(p, rates[p]) for p in parameters])
        m = optimizer.param_groups[0].get("momentum")
        if ahead and m and optimizer.state:
            velocity = [optimizer.state[p]["momentum_buffer"] for p in parameters]
            reach = m * (1 - m**foreseen_lag) / (1 - m)
            return weights - rate * reach * parameters_to_vector(velocity)
        return weights - rate * foreseen if ahead and m == 0 and not clip else weights

    def gradient_at(weights, batch):
        model = copy.deepcopy(case.model)
        vector_to_parameters(weights.clone(), model.parameters())
        case.loss(model, batch).backward()
        return torch.cat([p.grad.to_dense().flatten() for p in model.parameters()])

    for event in log:
        if event["event"] == "pass":
            batches, foreseen_lag = epochs[event["epoch"]], lag
            read, unlent = dict.fromkeys(range(n), served()), len(batches) - n
        if event["event"] != "update":
            continue
        records = event["contributions"]
        assert event["k"] == int(k + 0.5) >= len(records)
        for record in records:
            worker, in_block = record["worker"], in_block + 1
            if record["weight"]:
                g = gradient_at(read[worker], batches[record["span"][0]])
                norm, drift = float(g.norm()), float(g @ (served() - read[worker]))
                seen += 1
                recent = max(1 / seen, 1 / (4 * n))
                row = row + 1 if length and norm > 2 * length else 0
                if row == max(8, n):
                    length, row = 2 * length, 0
                short = min(norm, 1.2 * length) if length else norm
                length += recent * (short - length)
                spread += recent * (drift**2 - spread)
                delay = min(2, max(0, 1 + 0.7 * drift / math.sqrt(spread))) if spread else 1
                buffer = buffer + g * short / norm * delay / k
            unlent -= 1
            foreseen = buffer if unlent >= 0 else foreseen
            read[worker] = served()
        for p, g in zip(parameters, buffer.split([p.numel() for p in parameters]), strict=True):
            p.grad = g.view_as(p).clone()
        if clip:
            clip_grad_norm_(parameters, clip)
        optimizer.step()
        optimizer.zero_grad()
        for record in records:
            lag += (record["staleness"] - lag) / n
            if scheduler := case.options.get("batch_scheduler"):
                scheduler.step()
        ks.append(k)
        block, buffer = block + buffer, torch.zeros_like(buffer)
        foreseen, foreseen_lag = buffer, lag if unlent >= 0 else foreseen_lag
        read[worker] = served()
        if in_block >= n:
            if last is not None:
                cosine = float(torch.cosine_similarity(block, last, dim=0))
                k *= math.exp(-0.001 * min(n, 25) * in_block / n * cosine)
                k = max(1, n / 8, min(k, n))
            block, last, in_block = 0, block, 0
    return replaying.floats(case.model), ks
