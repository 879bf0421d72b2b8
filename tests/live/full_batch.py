"""A convex problem, and L-BFGS in one process (Nocedal and Wright, algorithms 7.4 and 3.1)."""

import torch
import torch.nn.functional as F
from live import cases
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import paceline


def problem():
    """Logistic regression, scaled so badly that some trial points are refused."""
    torch.manual_seed(0)
    data = cases.points(60)
    data.tensors[0].mul_(torch.logspace(-0.5, 1, 8))
    model = nn.Linear(8, 3).double()
    model.weight.data.mul_(0.05)
    return model, cases.shuffled(data, batch_size=8)


def loss_of(model, batch):
    penalty = sum(parameter.square().sum() for parameter in model.parameters())
    return F.cross_entropy(model(batch[0]), batch[1]) + 0.01 * penalty


def flat(model):
    return parameters_to_vector(model.parameters()).detach()


def train(epochs, stream=False, at=lambda place, run: None, **options):
    model, loader = problem()
    seen = []
    optimizer = torch.optim.SGD(model.parameters(), lr=123.0)
    options["evaluate"] = lambda model: {"sum": flat(model).sum()}
    with paceline.join(model, optimizer, **options) as run:
        for _ in run.epochs(1 if stream else epochs):
            for batch in run.batches(loader, epochs=epochs if stream else 1):
                loss = loss_of(model, batch)
                loss.backward()
                at("backward", run)
                run.step(loss)
                if run.every(1):
                    seen.append((run.steps, float(flat(model).sum())))
            seen.append((run.steps, float(flat(model).sum())))
    return {"weights": flat(model), "seen": seen}


def evaluate(weights):
    model, loader = problem()
    vector_to_parameters(weights, model.parameters())
    loss = loss_of(model, loader.dataset.tensors)
    return loss.item(), parameters_to_vector(torch.autograd.grad(loss, [*model.parameters()]))


def direction(gradient, pairs):
    """With the inverse Hessian written out, in place of the two loops."""
    if not pairs:
        return -gradient / max(1.0, gradient.norm())
    identity, (s, y) = torch.eye(len(gradient), dtype=gradient.dtype), pairs[-1]
    inverse = identity * (s @ y) / (y @ y)
    for s, y in pairs:
        left = identity - s.outer(y) / (s @ y)
        inverse = left @ inverse @ left.T + s.outer(s) / (s @ y)
    return -inverse @ gradient


def plain(evaluations, history):
    """The committed weights after each number of evaluations, from none."""
    weights, pairs = flat(problem()[0]), []
    loss, gradient = evaluate(weights)
    path, step = [weights, weights], direction(gradient, pairs)
    for _ in range(evaluations - 1):
        (new_loss, new_gradient), slope = evaluate(weights + step), float(step @ gradient)
        if new_loss <= loss + 1e-4 * slope:
            pairs = [*pairs, (step, new_gradient - gradient)][-history:]
            weights, loss, gradient = weights + step, new_loss, new_gradient
            step = direction(gradient, pairs)
        else:
            step = step * min(0.5, max(0.1, -slope / (2 * (new_loss - loss - slope))))
        path.append(weights)
    return path


def assert_matches_plain(results, evaluations, epochs, history, exact=True):
    path = plain(epochs, history)
    assert any(torch.equal(*path[i : i + 2]) for i in range(1, epochs)), "no trial is refused"
    seen = [(event["steps"], event["metrics"]["sum"]) for event in evaluations]
    for result in results:
        torch.testing.assert_close(result["weights"], path[-1], rtol=1e-7, atol=1e-9)
        seen += result["seen"]
    for steps, value in seen:
        since = path[steps // len(problem()[1]) :][: 1 if exact else None]
        assert min(abs(value - weights.sum()) for weights in since) < 1e-7, f"at step {steps}"
