import math
from collections import Counter
from functools import cache

import networkx
import pytest
from msgspec.structs import replace
from planning_machines import from_layout, random_machine, regular, vias
from support import SHARED, needs_corpus

from p2ptree.planning import check_plan, plan
from p2ptree.topology import load, machine, synthetic


def pairing(topology, devices=None):
    result = plan(topology, devices, "pairing")
    check_plan(result, topology)
    return result


def rounds(result):
    (tree,) = result.trees
    last = max((edge.round for edge in tree.edges), default=0)
    return [[(e.parent, e.child, e.via) for e in tree.edges if e.round == r] for r in range(1, last + 1)]


def pair_costs(topology):
    """Host pairs, PCIe pairs, time a byte and distance, read off the topology's graph."""
    graph = topology.graph
    pcie = graph.edge_subgraph((a, b) for a, b, kind in graph.edges(data="kind") if kind != "nvlink")
    costs = {}
    for pair in topology.pairs:
        one, other = topology.gpu(pair.a).above, topology.gpu(pair.b).above
        if pair.p2p and pair.nvlinks:
            speed = topology.nvlink_bytes_per_s(pair.a, pair.b)
        else:
            stops = [pair.a, pair.b] if pair.p2p else [pair.a, other[0], pair.b]
            paths = [networkx.shortest_path(pcie, *leg) for leg in networkx.utils.pairwise(stops)]
            speed = min(pcie.edges[e]["bytes_per_s"] for path in paths for e in networkx.utils.pairwise(path))
        shared = len(set(one) & set(other))
        distance = 5 if shared == 0 else 3 if shared == 1 else 1 if one == other else 2
        # Every speed of a random machine divides 240 GB/s, so this time is exact.
        assert 240e9 % speed == 0
        cost = (int(not pair.p2p), int(pair.p2p and not pair.nvlinks), int(240e9 / speed), distance)
        costs[pair.a, pair.b] = costs[pair.b, pair.a] = cost
    return costs


def add(one, other):
    return tuple(map(int.__add__, one, other))


def brute_force(topology):
    """Plays every possible round on every set of survivors. Returns the best costs, in order."""
    costs = pair_costs(topology)

    @cache
    def one_round(players):
        """The cheapest way to leave each set of survivors."""
        if not players:
            return {(): (0, 0, 0, 0)}
        first, rest = players[0], players[1:]
        outcomes = [((first, *left), cost) for left, cost in one_round(rest).items()]
        for partner in rest:
            for left, cost in one_round(tuple(player for player in rest if player != partner)).items():
                cost = add(cost, costs[first, partner])
                outcomes += [(tuple(sorted((winner, *left))), cost) for winner in (first, partner)]
        return dict(sorted(outcomes, key=lambda outcome: outcome[1], reverse=True))

    @cache
    def finish(players):
        if len(players) == 1:
            return (0, 0, 0, 0, 0)
        return min(
            add((host, pcie, 1, time, distance), finish(left))
            for left, (host, pcie, time, distance) in one_round(players).items()
            if left != players
        )

    return finish(topology.devices)


@pytest.mark.parametrize("count", range(2, 9))
def test_pairing_equals_brute_force(count):
    for seed in range(25):
        topology = random_machine(seed, count)
        result = pairing(topology)
        costs = pair_costs(topology)
        host, pcie, time, distance = map(
            sum, zip(*(costs[edge.parent, edge.child] for edge in result.trees[0].edges), strict=True)
        )
        assert (host, pcie, len(rounds(result)), time, distance) == brute_force(topology), seed
        assert (vias(result).count("host"), vias(result).count("pcie")) == (host, pcie)


@pytest.mark.parametrize("p2p", ["none", "all", "pairs"])
def test_any_count_is_joined_in_the_fewest_rounds(p2p):
    for count in [*range(1, 34), 72]:
        result = pairing(synthetic(count, p2p))
        assert len(rounds(result)) == math.ceil(math.log2(count)), count
        hosts = {"none": count - 1, "all": 0, "pairs": (count - 1) // 2}[p2p]
        assert vias(result).count("host") == hosts, count


def test_the_odd_device_waits():
    assert rounds(pairing(synthetic(3, "none"))) == [[(0, 1, "host")], [(0, 2, "host")]]
    assert [[pair[:2] for pair in pairs] for pairs in rounds(pairing(synthetic(7, "none")))] == [
        [(0, 1), (2, 3), (4, 5)],
        [(0, 2), (4, 6)],
        [(0, 4)],
    ]


def test_greedy_matching_would_strand_the_ends_of_a_line():
    line = from_layout([["cpu0"]] * 4, {(0, 2): 1, (0, 1): 2, (1, 3): 1}, p2p_level="NVL")
    assert rounds(pairing(line)) == [[(0, 2, "nvlink"), (1, 3, "nvlink")], [(0, 1, "nvlink")]]


def test_gpus_of_one_board_pair_first():
    topology = regular(4, 4, 4)
    boards = replace(topology, gpus=tuple(replace(gpu, board=gpu.index % 2) for gpu in topology.gpus))
    assert rounds(pairing(boards))[0] == [(0, 2, "pcie"), (1, 3, "pcie")]


@pytest.mark.parametrize("level", ["LOC", "PIX", "SYS"])
def test_a_large_machine_crosses_switches_and_sockets_no_more_than_it_must(level):
    topology = regular(32, 4, 16, p2p_level=level)
    result = pairing(topology)
    labels = Counter(topology.pair(edge.parent, edge.child).link for edge in result.trees[0].edges)
    assert (labels, len(rounds(result))) == ({"PIX": 24, "PHB": 6, "SYS": 1}, 5)


def test_an_island_among_single_gpus_costs_no_extra_round():
    island = {(a, b): 1 for a in range(8, 16) for b in range(a + 1, 16)}
    result = pairing(from_layout([["cpu0"]] * 16, island, p2p_level="NVL"))
    assert (vias(result).count("nvlink"), len(rounds(result))) == (7, 4)


def test_beyond_the_search_slow_pairs_are_still_the_fewest():
    for seed in range(20):
        topology = random_machine(seed, 10 + seed % 7)
        islands = []
        for pairs in ([p for p in topology.pairs if p.nvlinks], topology.pairs):
            graph = networkx.empty_graph(topology.devices)
            graph.add_edges_from((pair.a, pair.b) for pair in pairs if pair.p2p)
            islands.append(networkx.number_connected_components(graph))
        used = Counter(vias(pairing(topology)))
        assert (used["host"], used["pcie"]) == (islands[1] - 1, islands[0] - islands[1]), seed


def test_a_hub_takes_eight_peers_and_the_rest_go_through_the_host():
    hub = from_layout([["cpu0"]] * 13, p2p=[(0, leaf) for leaf in range(1, 13)])
    assert Counter(vias(pairing(hub))) == {"pcie": 8, "host": 4}


def test_caffes_box_pairs_each_switch_and_then_crosses_sockets():
    assert rounds(pairing(machine("caffe-4gpu"))) == [[(0, 1, "host"), (2, 3, "host")], [(0, 2, "host")]]


@needs_corpus
def test_real_matrices():
    def paired(name, **options):
        topology = load(SHARED / "topologies/matrix" / name, **options)
        return topology, rounds(pairing(topology))

    assert paired("caffe-3586.txt", p2p_level="LOC")[1] == [
        [(0, 1, "host"), (2, 3, "host")],
        [(0, 2, "host")],
    ]
    assert paired("a6000-3gpu-one-bridge-ansi.txt")[1] == [[(0, 1, "nvlink")], [(0, 2, "host")]]
    assert paired("gtx-7gpu-two-sockets-ansi.txt")[1] == [
        [(0, 1, "host"), (2, 3, "host"), (4, 5, "host")],
        [(0, 2, "host"), (4, 6, "host")],
        [(0, 4, "host")],
    ]
    dgx, steps = paired("dgx1-v100-tabs.txt")
    assert [len(pairs) for pairs in steps] == [4, 2, 1]
    assert Counter((via, dgx.pair(a, b).link) for pairs in steps for a, b, via in pairs) == {
        ("nvlink", "NV2"): 6,
        ("nvlink", "NV1"): 1,
    }
