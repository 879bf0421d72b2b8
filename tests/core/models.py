"""Model processes. Each is a generator that yields seconds to work, or None to await a message.

A gradient maps each sample to its coefficient, so an update shows exactly what went into it.
"""

from collections import defaultdict

from paceline.coordinator import messages as m

COORDINATOR = "coordinator"
UNIT = 2.0  # workers stage half of the summed gradient, so that a forgotten factor shows


class Died(Exception):
    pass


def combine(scaled):
    """The sum of (factor, gradient) pairs, rounded so that the order of the sum does not show."""
    total = defaultdict(float)
    for factor, gradient in scaled:
        for sample, value in gradient.items():
            total[sample] += factor * value
    return {sample: round(value, 9) for sample, value in total.items()}


class Process:
    def __init__(self, cluster, address):
        self.cluster = cluster
        self.scenario = cluster.scenario
        self.address = address
        self.inbox = []
        self.running = True
        self.listening = False
        self.dismissed = None
        self.log = []  # the gradient of each update
        self.state = {"model": f"initial {address}", "groups": "initial"}
        self.life = self.live()

    def send(self, message, receiver=COORDINATOR):
        self.cluster.send(self.address, receiver, message)

    def posted(self, message):
        """The coordinator has just sent this, whether or not the process lives to read it."""

    def take(self, wanted):
        """Wait for the first message that is `wanted`, and leave the others in the inbox."""
        while True:
            for index, (sender, message) in enumerate(self.inbox):
                if wanted(sender, message):
                    del self.inbox[index]
                    return message
            yield None

    def hello(self, host):
        self.send(m.Hello(self.address, {}, self.cluster.settings, m.Site(host)))

    def adopt(self, parts):
        self.state |= {name: blob[0].decode() for name, blob in parts.parts.items()}

    def apply(self, version, gradient, led=True):
        assert version == len(self.log) + 1
        self.log.append(gradient)


class Shard(Process):
    def live(self):
        self.staged, self.folded, self.norms, self.rulings = {}, [], [], []
        gone = set()
        self.hello("server")
        while True:
            message = yield from self.take(lambda sender, message: True)
            match message:
                case (m.Contribution() as contribution, gradient):
                    if contribution.worker not in gone:
                        self.staged[contribution.worker] = gradient
                        self.send(contribution)
                case m.Welcome():
                    self.send(m.Arrive("join", dict(self.state)))
                case m.Parts():
                    self.adopt(message)
                case m.Fold(term):
                    self.folded.append((term.factor, self.staged.pop(term.worker)))
                case m.Discard():
                    self.folded = []
                case m.Update():
                    yield from self._update(message)
                case m.Release(worker, grant):
                    assert grant.version == len(self.log)
                    self.send(grant, worker)
                case m.Peek(worker):
                    self.send(len(self.log), worker)
                case m.Gone(worker):
                    gone.add(worker)
                    self.staged.pop(worker, None)
                case _:
                    raise AssertionError(f"a shard got {message}")

    def _update(self, update):
        terms = self.folded + [(t.factor, self.staged.pop(t.worker)) for t in update.terms]
        self.folded = []
        if self.scenario.clip:
            self.send(m.Norm(update.version, -self.address * update.version))
            total = yield from self.take(lambda sender, message: isinstance(message, m.Norm))
            self.norms.append((total.version, total.squared))
        if self.cluster.strategy.name == "lbfgs":
            self.send(m.Measure(update.version, [-self.address * update.version]))
            self.rulings.append((yield from self.take(lambda _, said: isinstance(said, m.Ruling))))
        self.apply(update.version, combine((update.scale * f, gradient) for f, gradient in terms))
        if update.measure:
            self.send(m.Measure(update.version, [0.0, 1.0, 1.0]))


class SharedWeights:
    """What the workers of the shared route step. An entry counts even if its worker then dies."""

    def __init__(self):
        self.entries = {}  # by version
        self.writers = set()  # workers that have been sent an update, and are not through with it

    @property
    def log(self):
        return [self.entries[version + 1] for version in range(len(self.entries))]
