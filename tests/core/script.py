"""Drives a coordinator one message at a time, for orders that a test must spell out."""

from paceline.coordinator import messages as m
from paceline.coordinator import rounds
from paceline.coordinator.coordinator import Coordinator
from paceline.strategies import as_strategy


class Script:
    def __init__(self, strategy="async", workers=2, hosts="aaaa", gpus=(None,) * 4):
        strategy = as_strategy(strategy)
        self.settings = m.Settings(strategy.name, strategy._options(), strategy._exchanges()[0])
        self.servers = [-1] if self.settings.exchange == "server" else []
        self.coordinator = Coordinator(workers, len(self.servers), timeout=10)
        self.sites = [m.Site(host, gpu, near=True) for host, gpu in zip(hosts, gpus, strict=False)]
        self.now = 0.0
        self.sent = []  # (address, message)
        self.events = []

    @property
    def live(self):
        return list(self.coordinator.team.live)

    @property
    def failure(self):
        return self.coordinator.outcome.failure

    @property
    def remarks(self):
        return [event["text"] for event in self.events if event["event"] == "remark"]

    def say(self, sender, message):
        self.coordinator.receive(sender, message, self.now)
        self._collect()

    def kill(self, address):
        self.coordinator.lose(address, "killed", self.now)
        self._collect()

    def wait(self, seconds, beating):
        for _ in range(seconds):
            self.now += 1
            for address in beating:
                self.say(address, m.Heartbeat())
            self.coordinator.tick(self.now)
            self._collect()

    def got(self, address, kind):
        return [said for to, said in self.sent if to == address and isinstance(said, kind)]

    def hello(self, address, **traits):
        self.say(address, m.Hello(address, traits, self.settings, self.sites[address]))

    def join(self):
        for address in self.live + self.servers:
            self.hello(address)
        for address in self.live + self.servers:
            self.say(address, m.Arrive("join", {}))
        return self

    def begin(self, sizes=(16, 16, 16)):
        for worker in self.live:
            self.say(worker, m.Arrive("pass", {}, plan=m.Plan(list(sizes), 0, [len(sizes)])))
        return self

    def form(self):
        generation = self.group.generation
        for worker in self.live:
            self.say(worker, rounds.Offer(generation, None, flat=True))
        for worker in self.live:
            self.say(worker, rounds.Formed(generation))
        return self

    @property
    def group(self):
        return self.got(self.live[0], rounds.Regroup)[-1]

    def hand_over(self, worker, touched=(0,), exact=None, amended=False):
        size = self.got(worker, m.Grant)[-1].span.size
        contribution = m.Contribution(worker, size, float(size), 1.0, list(touched), {})
        self.say(worker, rounds.GradientReady(contribution, exact or {}, amended))

    def _collect(self):
        self.sent += self.coordinator.out.take_messages()
        self.events += self.coordinator.out.take_events()
