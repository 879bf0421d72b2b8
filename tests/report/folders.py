"""Run folders written by hand, whose figures have closed forms."""

import json

ORIGIN = 5.0  # when the first pass begins, on the coordinator's clock


def event(kind, time, **fields):
    """`time` counts from the first pass."""
    return {"event": kind, "time": ORIGIN + time, **fields}


def piece(worker, granted, arrived, *, fetching=0.0, busy=None, loss=1.0, samples=10, **fields):
    return {
        "worker": worker,
        "span": [0, 0, samples],
        "samples": samples,
        "weight": samples,
        "staleness": 0,
        "busy": arrived - granted - fetching if busy is None else busy,
        "waited": 0.0,
        "sums": {"loss": None if loss is None else loss * samples},
        "granted": ORIGIN + granted,
        "arrived": ORIGIN + arrived,
        "fetching": fetching,
        "sent": 100,
        "received": 50,
    } | fields


def update(time, steps, *pieces):
    return event("update", time, version=steps, steps=steps, k=len(pieces), contributions=pieces)


def evaluation(time, steps, **metrics):
    return event("evaluation", time, steps=steps, metrics=metrics)


def steady(accuracies=(0.1, 0.5, 0.7, 0.9), period=1.0, metric="accuracy"):
    """Two workers, an update of 20 samples each `period`, and an evaluation after each."""
    events = [evaluation(0, 0, **{metric: accuracies[0]})]
    for step, accuracy in enumerate(accuracies[1:], 1):
        start, stop = (step - 1) * period, step * period
        quick = piece(0, start, start + period / 2, loss=1 / step)
        slow = piece(1, start, stop, loss=1 / step, staleness=1)
        events += [update(stop, step, quick, slow), evaluation(stop, step, **{metric: accuracy})]
    return events


def write_run(folder, events, *, end=True, exchange="server", tail="", **settings):
    """`end` is True for a run that finished, a reason for one that failed, or None."""
    settings = {
        "format": 1,
        "paceline": "0.1.0",
        "started": "2030-01-01T00:00:00+00:00",
        "script": "train.py",
        "arguments": [],
        "workers": 2,
        "servers": 1,
        "strategy": "sync",
        "seed": 0,
        "timeout": 30.0,
    } | settings
    strategy = settings["strategy"] or "sync"
    lines = [
        event("header", -ORIGIN, format=1),
        event("start", -2, strategy=strategy, exchange=exchange, workers=settings["workers"]),
        event("pass", 0, epoch=0),
        *events,
    ]
    if end is not None:
        reason = None if end is True else end
        lines.append(event("end", lines[-1]["time"], finished=end is True, reason=reason))
    folder.mkdir(parents=True)
    (folder / "settings.json").write_text(json.dumps(settings))
    (folder / "events.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines) + tail)
    return folder
