"""Runs the clients of Flower's simulation one by one, in the script's own process.

Ray would run them out of the recorder's sight, and in another order each time.
"""

import copy
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np

from dpaudit.audit.runtime.seeding import generators, seed_with, set_state, state_of
from dpaudit.audit.training.pipeline.recording.recorder import Recorder, digest

# Flower's server is node 1.
_RUN, _SERVER, _FIRST_CLIENT = 1, 1, 2


class _Grid:
    """What a ServerApp sends its messages to."""

    def __init__(self, recorder: Recorder, client_app: Any, clients: int) -> None:
        self.run = SimpleNamespace(run_id=_RUN)
        self._recorder, self._client_app, self._flwr = recorder, client_app, sys.modules["flwr.app"]
        self._contexts = {
            _FIRST_CLIENT + at: self.context(
                _FIRST_CLIENT + at, {"partition-id": at, "num-partitions": clients}
            )
            for at in range(clients)
        }
        self._replies: dict[str, Any] = {}
        self._states: dict[str, Any] = {}
        self._sent = 0

    def context(self, node: int, config: dict[str, int]) -> Any:
        return self._flwr.Context(_RUN, node, config, self._flwr.RecordDict(), {})

    def get_node_ids(self) -> list[int]:
        return list(self._contexts)

    def create_message(
        self, content: Any, message_type: str, dst_node_id: int, group_id: str, ttl: Any = None
    ) -> Any:
        return self._flwr.Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def push_messages(self, messages: Iterable[Any]) -> list[str]:
        names = []
        for message in messages:
            self._sent += 1
            names.append(name := str(self._sent))
            vars(message.metadata).update(_run_id=_RUN, _src_node_id=_SERVER, _message_id=name)
            self._replies[name] = self._reply(copy.deepcopy(message))
        return names

    def pull_messages(self, message_ids: Iterable[str]) -> list[Any]:
        return [self._replies.pop(name) for name in sorted(self._replies.keys() & set(message_ids))]

    def send_and_receive(self, messages: Iterable[Any], *, timeout: Any = None) -> list[Any]:
        return [self._replies.pop(name) for name in self.push_messages(messages)]

    def _reply(self, message: Any) -> Any:
        """A client that fails ends the run. Flower would go on without it, and hide the cause."""
        with self._clients_generators():
            return self._client_app(message, self._contexts[message.metadata.dst_node_id])

    @contextmanager
    def _clients_generators(self) -> Iterator[None]:
        """A client that sets a seed does not set the server's."""
        self._swap_states()
        try:
            yield
        finally:
            self._swap_states()

    def _swap_states(self) -> None:
        with self._recorder.paused():
            for place, generator in generators(None):
                other, self._states[place] = self._states.get(place), state_of(generator)
                if other is None:
                    entropy = digest(self._recorder.plan.entropy, place)
                    seed_with(generator, np.random.SeedSequence(entropy))
                else:
                    set_state(generator, other)


def install(recorder: Recorder) -> None:
    """Once the script has imported `flwr.simulation`."""

    def run_simulation(
        server_app: Any, client_app: Any, num_supernodes: int, *args: Any, **keywords: Any
    ) -> None:
        grid = _Grid(recorder, client_app, num_supernodes)
        server_app(grid, grid.context(_SERVER, {}))

    for module in ("flwr.simulation", "flwr.simulation.run_simulation"):
        vars(sys.modules[module])["run_simulation"] = run_simulation
