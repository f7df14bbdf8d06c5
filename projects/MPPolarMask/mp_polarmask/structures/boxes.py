"""Finds intersecting boxes with a spatial index, and groups linked items."""

from collections.abc import Iterable, Sequence

import numpy as np
import shapely


def find_intersecting_boxes(boxes1: np.ndarray, boxes2: np.ndarray) -> np.ndarray:
    """Find the pairs of XYXY boxes, `(N, 4)` and `(M, 4)`, that touch or overlap.

    Returns:
        `(P, 2)` indices into `boxes1` and `boxes2`, sorted by the first.
    """
    return shapely.STRtree(shapely.box(*boxes2.T)).query(shapely.box(*boxes1.T)).T


def find_connected_components(index_pairs: Iterable[Sequence[int]]) -> list[np.ndarray]:
    """Return the sorted indices in each connected component of the graph with these edges."""
    import networkx  # Its import is slow, and few images need it.

    graph = networkx.Graph(list(map(tuple, index_pairs)))
    return [np.array(sorted(component)) for component in networkx.connected_components(graph)]
