"""`Lattice`: the paths of an automaton through the positions of a batch, and inference on them.

With independent weights w_t(c) on the token classes, a path has the weight prod_t w_t(c_t). That is a hidden Markov
chain, which a backward pass and a forward pass sample exactly. All weights are float64 logarithms.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class _Layer(NamedTuple):
    """The edges at one position. A node is a reachable pair of a sequence and a state."""

    sequences: np.ndarray
    classes: np.ndarray
    sources: np.ndarray
    targets: np.ndarray
    source_count: int
    target_count: int


def _reduce_by_node(values: np.ndarray, nodes: np.ndarray, node_count: int, use_max: bool = False) -> np.ndarray:
    """Return the logsumexp, or the maximum, of the `values` of each node."""
    maxima = np.full(node_count, -np.inf)
    np.maximum.at(maxima, nodes, values)
    if use_max:
        return maxima
    np.maximum(maxima, -1e300, out=maxima)  # avoids -inf minus -inf
    return maxima + np.log(np.bincount(nodes, np.exp(values - maxima[nodes]), node_count))


class Lattice:
    """Holds only the states that a sequence can reach, so the cost falls as its tokens become fixed.

    Args:
        transitions (`np.ndarray` of shape `[num_contexts, num_states, num_classes]`): The next state, or -1.
        start_states (`np.ndarray` of shape `[batch_size]`): The state before the first position.
        contexts (`np.ndarray` of shape `[batch_size, length]`): The context of each position.
        support (`np.ndarray` of shape `[batch_size, length, num_classes]`): The classes that each position may take.
        viable_masks (`np.ndarray` of shape `[n, length, num_states]`): The states after each position from which the
            rest of the sequence can be accepted.
        viable_indices (`np.ndarray` of shape `[batch_size]`): Each sequence's index in `viable_masks`.
    """

    def __init__(
        self,
        transitions: np.ndarray,
        start_states: np.ndarray,
        contexts: np.ndarray,
        support: np.ndarray,
        viable_masks: np.ndarray,
        viable_indices: np.ndarray,
    ) -> None:
        self.batch_size, length, self.class_count = support.shape
        self.layers: list[_Layer] = []
        state_count = transitions.shape[1]
        node_sequences = np.arange(self.batch_size)
        node_states = start_states
        node_indices = np.empty(self.batch_size * state_count, dtype=np.intp)
        for position in range(length):
            next_states = transitions[contexts[node_sequences, position], node_states]
            edges = np.flatnonzero((next_states >= 0) & support[:, position].take(node_sequences, 0))
            sources, classes = np.divmod(edges, self.class_count)
            keys = node_sequences[sources] * state_count + next_states.take(edges)
            is_viable = viable_masks[viable_indices, position].ravel()
            kept_edges = np.flatnonzero(is_viable[keys])
            keys = keys[kept_edges]
            sources = sources[kept_edges]
            is_reached = np.zeros_like(is_viable)
            is_reached[keys] = True
            node_keys = np.flatnonzero(is_reached)
            node_indices[node_keys] = np.arange(len(node_keys))
            edge_fields = (node_sequences[sources], classes[kept_edges], sources, node_indices[keys])
            self.layers.append(_Layer(*edge_fields, len(node_states), len(node_keys)))
            node_sequences, node_states = np.divmod(node_keys, state_count)

    def _get_edge_weights(self, log_weights: np.ndarray, position: int) -> np.ndarray:
        layer = self.layers[position]
        return log_weights[:, position].take(layer.sequences * self.class_count + layer.classes)

    @np.errstate(divide="ignore", invalid="ignore")
    def compute_backward(self, log_weights: np.ndarray, use_max: bool = False) -> list[np.ndarray]:
        """Return the total weight, or with `use_max` the highest, of the completions of each node of each position."""
        messages = [np.zeros(self.layers[-1].target_count)]
        for position, layer in reversed(list(enumerate(self.layers))):
            values = self._get_edge_weights(log_weights, position) + messages[-1][layer.targets]
            messages.append(_reduce_by_node(values, layer.sources, layer.source_count, use_max))
        return messages[::-1]

    @np.errstate(divide="ignore", invalid="ignore")
    def compute_log_marginals(self, log_weights: np.ndarray, backward: list[np.ndarray]) -> np.ndarray:
        """Return the log-probability `[batch_size, length, num_classes]` of each class under the path distribution."""
        marginals = np.empty(log_weights.shape)
        forward = -backward[0]
        for position, layer in enumerate(self.layers):
            values = forward[layer.sources] + self._get_edge_weights(log_weights, position)
            probs = np.exp(values + backward[position + 1][layer.targets])
            bins = layer.sequences * self.class_count + layer.classes
            totals = np.bincount(bins, probs, self.batch_size * self.class_count)
            marginals[:, position] = totals.reshape(self.batch_size, -1)
            forward = _reduce_by_node(values, layer.targets, layer.target_count)
        return np.log(marginals)

    def sample_path(self, backward: list[np.ndarray], choose: Callable[[int, np.ndarray], np.ndarray]) -> np.ndarray:
        """Return the classes `[batch_size, length]` of one path for each sequence.

        Args:
            backward (`list[np.ndarray]`): The result of `compute_backward`.
            choose (`Callable`): Maps a position and the weight `[batch_size, num_classes]` of the completions after
                each class to a class `[batch_size]`.
        """
        sequences = np.arange(self.batch_size)
        nodes = sequences
        path = np.empty((self.batch_size, len(self.layers)), dtype=np.int64)
        for position, layer in enumerate(self.layers):
            edges = np.flatnonzero(layer.sources == nodes[layer.sequences])
            index = layer.sequences[edges], layer.classes[edges]
            next_nodes = np.full((self.batch_size, self.class_count), -1)
            next_nodes[index] = layer.targets[edges]
            completion_weights = np.full(next_nodes.shape, -np.inf)
            completion_weights[index] = backward[position + 1][layer.targets[edges]]
            path[:, position] = choose(position, completion_weights)
            nodes = next_nodes[sequences, path[:, position]]
        return path
