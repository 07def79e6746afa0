"""A new pool finds shortest paths in a global NetworkX graph of 60,000 edges."""

# %%
from multiprocessing import Pool

import networkx as nx

graph = nx.barabasi_albert_graph(20_000, 3, seed=0)


def farness(node):
    return sum(nx.single_source_shortest_path_length(graph, node).values())


# %%
def step():
    with Pool(2) as pool:
        return sum(pool.map(farness, range(64)))
