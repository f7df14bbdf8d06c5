import math

import numpy as np
import pytest
import torch
from torch import nn

from mp_polarmask.modeling.semiconv import (
    KERNELS,
    apply_semi_convolution,
    compute_margin_loss,
    compute_pull_loss,
)


def compute_adjusted_rand_index(first, second):
    bins = [np.arange(labels.max() + 2) for labels in (first, second)]
    table = np.histogram2d(first, second, bins)[0]
    shared_pairs, first_pairs, second_pairs = (
        (counts * (counts - 1) / 2).sum() for counts in (table, table.sum(1), table.sum(0))
    )
    expected_pairs = first_pairs * second_pairs / math.comb(len(first), 2)
    return (shared_pairs - expected_pairs) / ((first_pairs + second_pairs) / 2 - expected_pairs)


def compute_cluster_labels(psi):
    """Greedily cluster the embeddings within the margin loss's unit distance of a seed."""
    labels = torch.full((len(psi),), -1)
    while (labels < 0).any():
        seed = psi[(labels < 0).nonzero()[0, 0]]
        labels[(labels < 0) & ((psi - seed).square().sum(1) < 1)] = labels.max() + 1
    return labels.numpy()


@pytest.mark.parametrize(("with_position", "low", "high"), [(False, -1, 0.3), (True, 0.95, 1.001)])
def test_embeddings_separate_identical_dots_only_with_position(with_position, low, high):
    torch.manual_seed(0)
    y, x = torch.meshgrid(torch.arange(40), torch.arange(40), indexing="ij")
    is_dot = (x % 10 - 4.5) ** 2 + (y % 10 - 4.5) ** 2 < 13
    labels = (1 + x // 10 + 4 * (y // 10))[is_dot]
    # Circular padding prevents the convolutions from inferring positions from the border.
    network = nn.Sequential(
        nn.Conv2d(1, 16, 9, padding=4, padding_mode="circular"), nn.ReLU(), nn.Conv2d(16, 4, 1)
    )
    position = torch.stack([x, y], -1)[is_dot] / 4

    def compute_embeddings():
        phi = network(is_dot[None].float()).permute(1, 2, 0)[is_dot]
        return apply_semi_convolution(phi, position).psi if with_position else phi

    def score_clusters():
        clusters = compute_cluster_labels(compute_embeddings().detach())
        return compute_adjusted_rand_index(labels.numpy(), clusters)

    assert score_clusters() < 0.8  # before training
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(150):
        indices = torch.randperm(len(labels))[:150]
        optimizer.zero_grad()
        compute_margin_loss(compute_embeddings()[indices], labels[indices], margin=0.5).backward()
        optimizer.step()
    assert low < score_clusters() < high


def test_kernels_match_calculated_values():
    first = apply_semi_convolution(torch.tensor([1.0, 0, 2]), torch.tensor([0.0, 0]))
    second = apply_semi_convolution(torch.tensor([-1.0, 0, 0]), torch.tensor([3.0, 2]))
    assert second.psi.tolist() == [2, 2, 0]
    log_kernels = {name: kernel()(first, second).item() for name, kernel in KERNELS.items()}
    assert log_kernels == pytest.approx(
        {"steered_bilateral": -(5 + 4) / 2, "bilateral": -(13 + 4) / 2, "laplacian": -3 / 0.25}
    )


def test_embedding_losses_match_calculated_values():
    psi = torch.tensor([[0.0], [1], [2], [9]])
    assert compute_pull_loss(psi, torch.tensor([True, False, True, False])) == 1
    # Two of the four same-instance pairs, and two of the eight others, violate the margin by 0.5.
    assert compute_margin_loss(psi, torch.tensor([1, 1, 0, 0]), 0.5) == pytest.approx(1 / 4 + 1 / 8)
