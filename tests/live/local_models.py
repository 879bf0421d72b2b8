"""Strategies with a model for each worker, in plain PyTorch. The log says who had which batch."""

import copy

import torch
from live import replaying
from live.replaying import EPOCHS, build, checksum


class Worker:
    """A model and an optimizer of its own, for the whole run."""

    def __init__(self, case):
        self.model, self.optimizer = copy.deepcopy((case.model, case.optimizers[0]))
        vars(self.optimizer).pop("step", None)  # a scheduler's wrapper, around the original
        self.case = case

    def step(self, batch, record):
        case = self.case
        for own, run in zip(self.model.parameters(), case.model.parameters(), strict=True):
            own.requires_grad_(run.requires_grad)
        groups = zip(self.optimizer.param_groups, case.optimizers[0].param_groups, strict=True)
        for own, run in groups if record["weight"] else ():
            gamma = getattr(case.options.get("batch_scheduler"), "gamma", 1.0)
            own["lr"] = run["lr"] * gamma ** record["scheduled"] * record["lr_scale"]
        if record["weight"]:
            case.loss(self.model, batch).backward()
            if limit := case.options.get("clip_norm"):
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), limit)
            self.optimizer.step()
            self.optimizer.zero_grad()


class Rounds:
    """Local SGD and DiLoCo, whose outer step is torch's own Nesterov SGD."""

    def __init__(self, name, log):
        (start,) = [event for event in log if event["event"] == "start"]
        self.case = case = build(name)
        self.options, self.workers, self.steps = start["options"], {}, 0
        self.live = list(range(start["workers"]))
        self.committed = [(0, checksum(case.model))]
        rate, momentum = self.options.get("outer_lr", 1), self.options.get("outer_momentum", 0)
        self.outer = torch.optim.SGD(case.model.parameters(), rate, momentum, nesterov=momentum > 0)
        epochs = [list(case.loader) for _ in range(EPOCHS)]
        for event in log:
            match event["event"]:
                case "pass":
                    self.begin(event["epoch"])
                    self.batches, self.used = epochs[event["epoch"]], []
                case "lost" | "joined":
                    self.regroup(event)
                case "update":
                    self.peer = event.get("peer")
                    pushes = {}
                    for record in event["contributions"]:
                        pushes.setdefault(record["worker"], []).append(record)
                        self.used.append(record["span"][0])
                        if record["worker"] not in self.workers:
                            self.workers[record["worker"]] = Worker(case)
                    self.update(pushes)
                    self.steps += len(event["contributions"])
                    self.committed.append((self.steps, checksum(case.model)))
                case "epoch":
                    assert sorted(self.used) == list(range(len(self.batches)))
        case.between(EPOCHS - 1, True)

    def begin(self, epoch):
        if epoch:
            state = self.case.optimizers[0].state
            state["unedited"] = {}
            self.case.between(epoch - 1, True)
            self.committed.append((self.steps, checksum(self.case.model)))
            if state.pop("unedited", None) is None:
                for worker in self.workers.values():
                    worker.optimizer.state.clear()

    def regroup(self, event):
        if event["event"] == "joined":  # its optimizer starts afresh
            self.workers.pop(event["worker"], None)

    def update(self, pushes):
        model = self.case.model
        for rank, records in pushes.items():
            assert not any(record["staleness"] for record in records)
            self.workers[rank].model.load_state_dict(model.state_dict())
            for record in records:
                self.workers[rank].step(self.batches[record["span"][0]], record)
        mean = self.mean(pushes)
        for name, parameter in model.named_parameters():
            parameter.grad = parameter.data - mean[name] if parameter.requires_grad else None
        self.compress(list(model.parameters()))
        self.outer.step()
        for name, buffer in model.named_buffers():
            buffer.copy_(mean[name])

    def compress(self, parameters):
        """A subclass does to their pseudo-gradients what its codec would."""

    def mean(self, pushes):
        weights = {rank: sum(r["weight"] for r in records) for rank, records in pushes.items()}
        states = {rank: self.workers[rank].model.state_dict() for rank in pushes}
        total = sum(weights.values())
        return {
            name: sum(states[rank][name].double() * (weights[rank] / total) for rank in pushes)
            for name in self.case.model.state_dict()
        }


class Elastic(Rounds):
    """EASGD and EAMSGD. Buffers are right only under sync, or with one worker."""

    def begin(self, epoch):
        def described():
            return checksum(model), [p.requires_grad for p in model.parameters()]

        model = self.case.model
        before = described()
        super().begin(epoch)
        if not epoch:
            self.centres, self.own = [None], {}
        elif before != described():
            self.own.clear()
        self.centres[-1] = [p.detach().clone() for p in model.parameters()]

    def update(self, pushes):
        model, delta = self.case.model, self.options["momentum"]
        for rank, records in pushes.items():
            worker = self.workers[rank]
            if rank not in self.own:
                start = self.centres[-1 - records[0]["staleness"]]
                self.own[rank] = [[z.clone(), torch.zeros_like(z)] for z in start]
            for own, run in zip(worker.model.buffers(), model.buffers(), strict=True):
                own.copy_(run)
            for record in records[:-1]:
                self.step(worker, self.own[rank], record, delta)
            last = records[-1]
            flushed = len(records) < self.options["steps"]  # on a lease of its own, after the step
            if flushed:
                self.step(worker, self.own[rank], last, delta)
            centre = zip(self.own[rank], self.centres[last["centre"]], strict=True)
            moves = [last["alpha"] * (x - z) for (x, _), z in centre]
            if not flushed:
                self.step(worker, self.own[rank], last, delta)
            for (x, _), z, move in zip(self.own[rank], model.parameters(), moves, strict=True):
                x -= move
                z.data += move
        for name, buffer in model.named_buffers():
            buffer.copy_(self.mean(pushes)[name])
        self.centres.append([p.detach().clone() for p in model.parameters()])

    def step(self, worker, own, record, delta):
        for p, (x, v) in zip(worker.model.parameters(), own, strict=True):
            p.data.copy_(x + delta * v)
        ahead = [p.detach().clone() for p in worker.model.parameters()]
        worker.step(self.batches[record["span"][0]], record)
        for p, y, (x, v) in zip(worker.model.parameters(), ahead, own, strict=True):
            v.mul_(delta).add_(p.data - y)  # which under SGD is -rate * g(x + delta * v)
            x += v


class Gossip(Rounds):
    """For simulated runs, in which meetings do not overlap."""

    def begin(self, epoch):
        super().begin(epoch)
        self.own = {rank: replaying.floats(self.case.model) for rank in self.live}
        self.history = [self.own]

    def regroup(self, event):
        rank, self.own = event["worker"], dict(self.own)
        if event["event"] == "joined":
            self.live.append(rank)
            self.own[rank] = replaying.floats(self.case.model)
        else:
            self.live.remove(rank)
        self.history[-1] = self.own
        if len(self.used) < len(self.batches):  # or the mean has been taken
            self.average()
            self.committed.append((self.steps, checksum(self.case.model)))

    def update(self, pushes):
        ((rank, records),) = pushes.items()
        worker, own = self.workers[rank], dict(self.own)
        read = self.history[-1 - records[0]["staleness"]][rank]
        worker.model.load_state_dict(read, strict=False)
        for record in records:
            worker.step(self.batches[record["span"][0]], record)
        stepped = replaying.floats(worker.model)

        def halfway():
            return {name: (own[rank][name] + own[self.peer][name]) / 2 for name in read}

        for name, _ in worker.model.named_buffers():  # these are replaced, before any meeting
            if name in read:
                own[rank] = own[rank] | {name: stepped[name]}
                stepped = stepped | {name: read[name]}
        if self.peer is not None and self.options["mode"] == "pair":
            own[rank] = own[self.peer] = halfway()
        own[rank] = {name: own[rank][name] + stepped[name] - read[name] for name in read}
        if self.peer is not None and self.options["mode"] == "pull":
            own[rank] = halfway()
        self.own = own
        self.history.append(own)
        self.average()

    def average(self):
        for name, value in self.case.model.state_dict().items():
            if value.is_floating_point():
                value.copy_(sum(self.own[rank][name] for rank in self.live) / len(self.live))


def assert_explained(name, log, results, exact):
    (start,) = [event for event in log if event["event"] == "start"]
    kind = {"easgd": Elastic, "gossip": Gossip}.get(start["strategy"].partition(":")[0], Rounds)
    replaying.assert_explained(name, log, results, exact, kind)
