import math
import random

import networkx

from sferic.ir.autograd.flow import FlowNetwork


def test_cuts_are_those_of_networkx():
    for seed in range(200):
        rng, ours, theirs = random.Random(seed), FlowNetwork(0, 1), networkx.DiGraph()
        theirs.add_nodes_from([0, 1])
        nodes = range(rng.randint(3, 25))
        for start, end in {tuple(rng.sample(nodes, 2)) for _ in range(3 * len(nodes))}:
            capacity = rng.choice([0, 1, 2, 7, 2**62, *[math.inf] * (start != 0)])
            ours.add_edge(start, end, capacity)
            theirs.add_edge(start, end, **({} if capacity == math.inf else {"capacity": capacity}))
        assert ours.sink_side() == networkx.minimum_cut(theirs, 0, 1)[1][1], seed
