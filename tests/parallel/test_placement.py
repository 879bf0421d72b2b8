"""The cost model against closed forms, and the searches against enumeration."""

import math
import subprocess
import sys
from contextlib import nullcontext
from itertools import combinations, pairwise, product
from random import Random

import pytest
from msgspec.structs import replace

from paceline.cluster.description import NetworkLink
from paceline.errors import UsageError
from paceline.parallel.placement import choose as choosing
from paceline.parallel.placement import spelling
from paceline.parallel.placement.chain import Chain
from paceline.parallel.placement.choose import Problem, best_of, explore, require_fit, require_room
from paceline.parallel.placement.costs import (
    Device,
    LayerCost,
    MemoryPool,
    ModelProfile,
    Regime,
    StagePlacement,
)
from paceline.parallel.placement.prediction import predict
from paceline.parallel.placement.reinforce import reinforce
from paceline.parallel.placement.search import Landscape, anneal
from paceline.parallel.splits import Pipeline, as_split

MIB = 2**20


def ideal(**settings):
    return Regime(copying=0, posting=0, **settings)


def choose(*problem):
    require_fit(Problem(*problem), best := choosing.choose(*problem))
    return best.placement


def uniform(count, weights=0, saved=0, size=0, **extra):
    """Forward takes 1 s, and backward 2."""
    layers = [
        LayerCost(f"l{n}", 1, 2, {f"w{n}": weights}, saved, (n,), (n + 1,)) for n in range(count)
    ]
    sizes = dict.fromkeys(range(1, count), size) | {0: 0, count: 0}
    return ModelProfile(tuple(layers), sizes, (0,), (count,), **extra)


def in_turn(stages):
    return StagePlacement.of(range(stages + 1))


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
@pytest.mark.parametrize(("stages", "m"), [(1, 3), (2, 8), (4, 2), (4, 16)])
def test_the_bubble_and_memory_are_the_papers(schedule, stages, m):
    profile, regime = (
        uniform(stages, weights=100, saved=7),
        ideal(schedule=schedule, micro_batches=m),
    )
    found = predict(profile, [Device()] * stages, in_turn(stages), regime)
    assert found.seconds == 3 * (m + stages - 1)
    assert found.bubble == pytest.approx((stages - 1) / (m + stages - 1))
    for s in range(stages):
        flying = m if schedule == "gpipe" else min(stages - s, m)
        assert found.memory[(s + 1) % stages] == 400 + 7 * flying


def test_recomputation_trades_time_for_memory():
    regime = ideal(schedule="gpipe", micro_batches=4, recompute=True)
    found = predict(uniform(2, saved=1000, size=10), [Device()] * 2, in_turn(2), regime)
    assert found.seconds == 4 * (4 + 1)
    assert found.memory == [1000 + 4 * 10] * 2


def test_pipedream_stashes_weights_and_beats_a_flush():
    problem = uniform(3, weights=100), [Device()] * 3, in_turn(3)
    found = predict(*problem, ideal(schedule="pipedream", micro_batches=4))
    assert found.memory == [400, 600, 500]
    assert 12 <= found.seconds < predict(*problem, ideal(micro_batches=4)).seconds


def test_a_letter_takes_the_slower_link_and_both_latencies():
    devices = [Device(link=NetworkLink(100, 0.25)), Device(0.5, link=NetworkLink(10, 0.5))]
    found = predict(uniform(2, size=50), devices, in_turn(2), ideal(micro_batches=1))
    assert found.seconds == 0.75 + 2 + (5 + 0.75) + 3 + (5 + 0.75) + 4 + 0.75


def test_replicas_sum_their_gradients_and_then_step():
    devices, both = [Device(link=NetworkLink(10))] * 2, StagePlacement.of([0, 1], [(0, 1)])
    profile = uniform(1, weights=50, update=0.02)
    frozen = uniform(1, weights=50, update=0.02, frozen=frozenset({"w0"}))
    regime = ideal(schedule="gpipe", micro_batches=4)
    assert predict(profile, devices, both, regime).seconds == 6 + 5 + 1
    assert predict(frozen, devices, both, regime).seconds == 6


def test_any_placement_plays_to_its_end_and_is_no_faster_than_its_work():
    for seed in range(150):
        (profile, devices, regime), random = drawn(seed), Random(seed)
        count, widest = len(profile.layers), 1 + (regime.schedule != "pipedream")
        edges = [0, *sorted(random.sample(range(1, count), random.randrange(count))), count]
        holders = [random.sample(range(len(devices)), random.randint(1, widest)) for _ in edges[1:]]
        placement = StagePlacement.of(edges, [tuple(sorted(held)) for held in holders])
        work = regime.micro_batches * sum(x.forward + x.backward for x in profile.layers)
        seconds = predict(profile, devices, placement, regime).seconds
        assert seconds >= work / sum(device.speed for device in devices)


def branches():
    reads = [(0,), (1,), (1,), (1,), (2, 3, 4), (5,)]
    work = [1, 6, 3, 2, 1, 2]
    layers = [LayerCost(f"l{n}", t, t, {}, 0, reads[n], (n + 1,)) for n, t in enumerate(work)]
    return ModelProfile(tuple(layers), dict.fromkeys(range(7), 1), (0,), (6,))


def test_branches_compute_side_by_side():
    placement = StagePlacement.of([0, 2, 4, 6], [(0,), (1,), (0,)])
    found = predict(branches(), [Device()] * 2, placement, ideal(micro_batches=1))
    # Forward, the first branch is in one stage with the fork, so the others wait for both.
    assert found.seconds == 2 * (1 + 6 + 5 + 3)
    placement = StagePlacement.of([0, 1, 2, 4, 6], [(0,), (1,), (0,), (0,)])
    found = predict(branches(), [Device()] * 2, placement, ideal(micro_batches=1))
    assert found.seconds == 2 * (1 + 6 + 3)


def drawn(seed):
    """With skip connections, an input that is read late, and tied and frozen weights."""
    random = Random(seed)
    count, whole = random.randint(4, 7), random.randint
    layers = []
    for n in range(count):
        weights = {f"w{n}": whole(0, 40)} | ({"tied": 30} if random.random() < 0.25 else {})
        reads = (n, whole(0, n)) if random.random() < 0.3 else (n,)
        times = random.random(), 2 * random.random()
        layers.append(LayerCost(f"l{n}", *times, weights, whole(0, 30), reads, (n + 1,)))
    sizes = {value: whole(1, 20) for value in range(count + 1)}
    profile = ModelProfile(
        tuple(layers), sizes, (0,), (count,), frozenset(), frozenset({"w1"}), 0.1, 0.01
    )
    kinds = [
        Device(random.choice([1, 0.3]), random.choice([None, 500, 900]), NetworkLink(whole(5, 100)))
        for _ in range(3)
    ]
    regime = Regime(
        schedule=random.choice(["gpipe", "1f1b", "pipedream"]),
        micro_batches=whole(2, 7),
        recompute=random.random() < 0.3,
        copying=0.001,
    )
    return profile, [random.choice(kinds) for _ in range(whole(2, 4))], regime


def bottleneck(profile, devices, regime, edges, holders):
    """The formula of `chain`, for one placement, straight from the layers."""
    worst, m = 0.0, regime.micro_batches
    for s, ((start, stop), held) in enumerate(zip(pairwise(edges), holders, strict=True)):
        own = profile.layers[start:stop]
        others = profile.layers[:start] + profile.layers[stop:]
        weights = {name: size for x in own for name, size in x.parameters.items()}
        learned = {name: size for name, size in weights.items() if name not in profile.frozen}
        trained, r = sum(learned.values()), len(held)
        tied = sum(n for name, n in learned.items() if any(name in x.parameters for x in others))
        here, there = ({v for x in part for v in x.inputs + x.outputs} for part in (own, others))
        ends = {*profile.inputs, *profile.outputs}
        depth = sum(map(len, holders[s:]))
        hop = holders[-1] != (0,)
        flying = {"gpipe": m, "1f1b": min(m, depth + hop), "pipedream": depth}[regime.schedule]
        flying, turns = math.ceil(flying / r), math.ceil(m / r)
        need = sum(weights.values()) + 3 * trained
        need += flying * sum(profile.value_bytes[v] for v in here & (there | ends))
        need += sum(x.activations for x in own) * (1 if regime.recompute else flying)
        need += (flying - 1) * trained * (regime.schedule == "pipedream")
        for index in held:
            device = devices[index]
            if device.memory and need > device.memory:
                return math.inf
            crossing = (here | ends) & there if index == 0 else here & (there | ends)
            traffic = turns * sum(profile.value_bytes[v] for v in crossing)
            summed = tied + 2 * (r - 1) / r * trained
            compute = turns * sum(x.forward * (1 + regime.recompute) + x.backward for x in own)
            compute += 2 * regime.copying * traffic + m * profile.loss * (index == 0)
            load = max(compute / device.speed, traffic / device.link.bandwidth)
            load += summed / device.link.bandwidth
            load += (2 * regime.copying * summed + profile.update * trained) / device.speed
            worst = max(worst, load)
    return worst


@pytest.mark.parametrize("replicate", [False, True])
def test_the_partitioner_equals_brute_force(replicate):
    kinds = set()
    for seed in range(40):
        profile, devices, regime = drawn(seed)
        count, n = len(profile.layers), len(devices)
        least = {True: math.inf, False: math.inf}
        for stage_of in product(range(n), repeat=n):
            holders = [
                tuple(d for d in range(n) if stage_of[d] == s) for s in range(max(stage_of) + 1)
            ]
            if all(0 < len(held) <= (regime.micro_batches if replicate else 1) for held in holders):
                for cuts in combinations(range(1, count), len(holders) - 1):
                    value = bottleneck(profile, devices, regime, [0, *cuts, count], holders)
                    last = holders[-1] == (0,)
                    least[last] = min(least[last], value)
        for last, expected in least.items():
            found = Chain(profile, devices, regime, replicate).fastest(last)
            kinds.add(found and max(map(len, found[1].holders)) > 1)
            assert (found[0] if found else math.inf) == pytest.approx(expected), seed
            if found:
                edges, holders = found[1].edges, found[1].holders
                assert sorted(sum(holders, ())) == list(range(n))
                assert bottleneck(profile, devices, regime, edges, holders) == pytest.approx(
                    expected
                )
    assert kinds == {None, False, replicate}


def test_reinforce_finds_the_enumerated_optimum_of_a_tiny_graph():
    problem = (
        branches(),
        [Device(link=NetworkLink(4)), Device(), Device(0.5)],
        ideal(micro_batches=1),
    )
    every = Landscape(*problem)
    least = min(map(every.cost, product(range(3), repeat=6)))
    found = sorted(reinforce(Landscape(*problem), 400, seed).seconds for seed in range(8))
    assert found[:4] == pytest.approx([least] * 4)  # it may settle on a local optimum
    assert found[-1] < 1.1 * least


def test_annealing_gives_a_device_several_stages_to_overlap_branches():
    problem = branches(), [Device()] * 2, ideal(micro_batches=1)
    found = anneal(Landscape(*problem, start=StagePlacement.of([0, 3, 6])), 400)
    assert found.seconds == 2 * (1 + 6 + 3)  # the longest path


def test_the_policy_learns_to_draw_cheaper_placements():
    costs = []

    class Watched(Landscape):
        def cost(self, assignment):
            costs.append(super().cost(assignment))
            return costs[-1]

    reinforce(Watched(uniform(12), [Device(), Device(0.2)], ideal(micro_batches=1)), 400)
    least = 11 * 3 + 3 / 0.2
    assert sum(costs[-40:]) / 40 < 1.1 * least < 1.5 * least < sum(costs[:40]) / 40


def test_a_slow_device_gets_less_and_the_lead_stays_last():
    for speeds, edges in [((1, 1 / 3), [0, 3, 12]), ((1 / 3, 1), [0, 9, 12]), ((1, 1), [0, 6, 12])]:
        found = choose(uniform(12), [Device(s) for s in speeds], Pipeline(), Regime())
        assert found == StagePlacement.of(edges, [(1,), (0,)])


def test_memory_moves_the_cut():
    devices = [Device(memory=17 * MIB), Device()]
    assert choose(uniform(12, weights=MIB), devices, Pipeline(), Regime()).edges == [0, 8, 12]


@pytest.mark.parametrize(("layers", "count"), [(1200, 8), (100, 16)])
def test_many_unequal_devices_each_get_one_stage_in_proportion(layers, count):
    devices = [Device(1 + n / count, 2**40 + n) for n in range(count)]
    found = choose(uniform(layers), devices, Pipeline(stages=count), Regime(micro_batches=32))
    assert sorted(found.holders) == [(n,) for n in range(count)]
    longest = max((stop - start) / devices[d].speed for start, stop, (d,) in found.stages)
    assert longest < 1.25 * layers / sum(device.speed for device in devices)


def test_only_a_plan_replicates_a_stage():
    heavy = LayerCost("heavy", 3, 6, {"w0": 1}, 0, (0,), (1,))
    profile = uniform(3, weights=1000)
    profile = ModelProfile((heavy, *profile.layers[1:]), profile.value_bytes, (0,), (3,))
    problem = (
        profile,
        [Device(link=NetworkLink(10))] * 3,
        Pipeline(stages=3),
        Regime(micro_batches=12),
    )
    assert choose(*problem).holders == [(1,), (2,), (0,)]
    assert explore(*problem).placement == StagePlacement.of([0, 1, 3], [(1, 2), (0,)])


def test_even_counts_parameters_and_not_time():
    sizes = [50, 0, 10, 10, 30, 20, 30]
    layers = [
        LayerCost(f"l{n}", n, n, {f"w{n}": s}, 0, (n,), (n + 1,)) for n, s in enumerate(sizes)
    ]
    profile, split = ModelProfile(tuple(layers), {}, (0,), (7,)), Pipeline(stages=3, cut="even")
    assert choose(profile, [Device()] * 3, split, Regime()).edges == [0, 2, 5, 7]


@pytest.mark.parametrize(
    ("memory", "saved", "words"),
    [
        (3, 0, r"needs 8 MiB and has 3 MiB.* 16 MiB in all.* have 6 MiB.*l0, needs 4 MiB.*tensor"),
        (5, 0, "Try more stages, or an optimizer"),
        (13, MIB, "Try schedule=1f1b, with which it fits"),
        (11, MIB, "Try recompute=true, with which it fits"),
        (9, MIB, "more micro_batches"),
    ],
)
def test_a_model_that_cannot_fit_gets_the_numbers(memory, saved, words):
    profile, devices = uniform(4, weights=MIB, saved=saved), [Device(memory=memory * MIB)] * 2
    with pytest.raises(UsageError, match=words):
        choose(profile, devices, Pipeline(schedule="gpipe"), Regime(schedule="gpipe"))


def test_processes_that_share_memory_divide_it_as_they_need_it():
    def sharing(mib):
        return [
            Device(speed, mib * MIB, pools=(MemoryPool(mib * MIB, (0, 1)),)) for speed in (1, 3)
        ]

    profile = uniform(12, weights=MIB)
    assert choose(profile, sharing(49), Pipeline(), Regime()).edges == [0, 9, 12]
    words = "processes 0, 1 need 48 MiB and share 40 MiB, which is 8 MiB too little.*more machines"
    with pytest.raises(UsageError, match=words):
        choose(profile, sharing(40), Pipeline(), Regime())


def test_part_of_the_memory_stays_free_if_that_is_possible():
    def edges(*mib):
        devices = [Device(memory=n * MIB) for n in mib]
        return choose(uniform(12, weights=MIB), devices, Pipeline(), Regime(fill=0.8)).edges

    assert edges(25, 100) == [0, 7, 12]
    assert edges(25, 25) == [0, 6, 12]


@pytest.mark.parametrize(
    ("cut", "mib", "short"),
    [("auto", 24, 0), ("auto", 23, 1), ("learned", 20, 4), ("even", 12, 0), ("l6", 11, 13)],
)
def test_sizes_alone_refuse_a_search_by_all_state_and_a_fixed_cut_by_weights_and_gradients(
    cut, mib, short
):
    profile, devices = uniform(12, weights=MIB), [Device(memory=mib * MIB)] * 2
    refusal = pytest.raises(UsageError, match=f"needs 24 MiB.* {short} MiB too little")
    with refusal if short else nullcontext():
        require_room(Problem(profile, devices, Pipeline(cut=cut), Regime()))


FAR = Device(link=NetworkLink(latency=0.75))


def test_by_default_the_latency_costs_only_one_way_there_and_back():
    problem = uniform(4, saved=7), [FAR] * 4, in_turn(4)
    found = predict(*problem, ideal(micro_batches=32))
    assert found.seconds == 3 * (32 + 3) + 8 * 1.5
    assert found.placement.ahead == (2, 2, 2, 0)
    assert found.memory[1] == 7 * (4 + 6)
    assert predict(*problem, ideal(micro_batches=32, ahead=(0,))).seconds > 1.5 * found.seconds


def test_stages_fall_behind_as_far_as_helps_and_fits():
    def best(memory=None, latency=1e-9, **options):
        devices, split = (
            [Device(1, memory, NetworkLink(latency=latency))] * 4,
            Pipeline(stages=4, **options),
        )
        problem = Problem(uniform(4, 1, 1000), devices, split, ideal(micro_batches=16))
        return best_of([problem], choosing.choose)[1]

    plain, free, tight = best(behind=0), best(), best(memory=6500)
    assert (plain.placement.behind, plain.seconds) == (0, pytest.approx(3 * (16 + 3)))
    assert (free.placement.behind, free.seconds) == (3, pytest.approx(3 * 16 + 3))
    assert (tight.placement.behind, best(latency=0).placement.behind) == (1, 0)
    assert max(plain.memory) < max(tight.memory) <= 6500 < max(free.memory)
    assert free.seconds < tight.seconds < plain.seconds


def test_stages_run_ahead_only_as_far_as_memory_allows():
    times = []
    for room in (3, 4, 6, 8, 10):
        devices = [FAR, replace(FAR, memory=7 * room), FAR, FAR]
        found = predict(uniform(4, saved=7), devices, in_turn(4), ideal(micro_batches=32))
        assert found.memory[1] == 7 * max(room, 4)
        times.append(found.seconds)
    assert times[0] == times[1] > times[2] > times[3] >= times[4]


def test_rounding_shortens_only_the_letters_that_have_gradients():
    devices, regime = [Device(link=NetworkLink(10))] * 2, ideal(micro_batches=1, rounding=0.25)
    assert predict(uniform(2, size=80), devices, in_turn(2), regime).seconds == 6 + 2 + 2
    fixed = uniform(2, size=80, constants=frozenset({1}))
    assert predict(fixed, devices, in_turn(2), regime).seconds == 6 + 8


def test_the_processes_of_one_machine_get_neighbouring_stages():
    hosts = "abcbca"
    devices = [
        Device(link=NetworkLink(10), latencies=tuple(None if h == own else 1.0 for h in hosts))
        for own in hosts
    ]
    found = choose(uniform(6, size=10), devices, Pipeline(stages=6), ideal())
    order = [hosts[process] for (process,) in found.holders]
    assert sum(a != b for a, b in pairwise(["a", *order])) == 3


@pytest.mark.parametrize(
    ("device", "overhead", "tried", "kept"),
    [
        (Device(), 0, [8], 8),
        (FAR, 0, [8, 16, 32], 32),
        (FAR, 0.5, [8, 16], 8),
        (Device(memory=300), 0.5, [8, 16], 16),
    ],
)
def test_more_micro_batches_are_tried_for_links_or_memory_while_they_help(
    device, overhead, tried, kept
):
    asked = []

    def timed(count):
        asked.append(count)
        plain, seconds = uniform(2, saved=1600 // count), 8 / count + overhead
        layers = tuple(replace(x, forward=seconds, backward=2 * seconds) for x in plain.layers)
        profile = replace(plain, layers=layers)
        return Problem(
            profile, [device] * 2, Pipeline(on="1/0", behind=0), ideal(micro_batches=count)
        )

    problem, best = best_of(map(timed, (8, 16, 32)), choosing.choose)
    assert (asked, problem.regime.micro_batches, best.excess) == (tried, kept, 0)


def test_the_learned_cut_overlaps_branches_and_leaves_a_good_chain_alone():
    def both(profile, count):
        problems = ((profile, [Device()] * 2, Pipeline(cut=cut)) for cut in ("auto", "learned"))
        return [choosing.choose(*problem, ideal(micro_batches=count)) for problem in problems]

    auto, learned = both(branches(), 1)
    assert learned.seconds == 2 * (1 + 6 + 3) < auto.seconds
    auto, learned = both(uniform(2), 8)
    assert learned == auto


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("bits=4", "must be 16 or 8"),
        ("ahead=-1", "whole number from 0"),
        ("behind=1,recompute=true", "without recompute"),
        ("ahead=1/2/3", "or 2 that are joined"),
        ("ahead=1,schedule=gpipe", "is for schedule=1f1b"),
        ("cut=learned,on=0/1", "Use cut=auto"),
        ("cut=learned,ahead=1/0", "from 0 up\\.$"),
    ],
)
def test_wrong_options_are_explained(options, words):
    with pytest.raises(UsageError, match=words):
        as_split(f"pipeline:{options}")


NAMES = ["conv", "a.0.x", "a.0.y", "a.1.x", "odd, name", "even", "conv@2", "@1"]


def test_every_placement_is_read_back_from_its_spelling():
    for cuts in combinations(range(1, len(NAMES)), 2):
        for holders in ([(1,), (2,), (0,)], [(0,), (1, 2), (0,)]):
            placement = StagePlacement.of([0, *cuts, len(NAMES)], holders)
            text = str(spelling.spell(Pipeline(stages=3), placement, NAMES))
            assert spelling.read(as_split(text), NAMES) == placement
    whole = StagePlacement.of([0, len(NAMES)], [(0, 1)])
    assert spelling.read(spelling.spell(Pipeline(), whole, NAMES), NAMES) == whole
    assert spelling.spell(Pipeline(), StagePlacement.of([0, 3, 8]), NAMES) == Pipeline(cut="a.1")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("cut=cnov", "Did you mean 'conv'"),
        ("cut=conv", "empty"),
        ("stages=3,cut=a.1/a.0", "before a.0 empty"),
        ("stages=3,cut=a", "makes 2 stages, but stages is 3"),
        ("cut=a,on=1/2", "processes 0 to 1"),
        ("cut=a,on=1+1/0", "twice"),
        ("cut=a,on=1-0", "as in 1/0"),
        ("stages=9", "too few for 9 stages"),
    ],
)
def test_a_wrong_cut_is_explained(options, words):
    layers = tuple(LayerCost(name, 1, 1, {}, 0, (n,), (n + 1,)) for n, name in enumerate(NAMES))
    split = as_split(f"pipeline:{options}")
    with pytest.raises(UsageError, match=words):
        choose(ModelProfile(layers, {}, (0,), (8,)), [Device()] * split.stages, split, Regime())


def test_neither_placement_nor_the_commands_import_torch():
    modules = "sys, paceline.cli, paceline.parallel.placement.choose"
    code = f"import {modules}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
