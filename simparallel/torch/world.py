"""The shape of a launch, and a rank's place in it. This imports no torch."""

from __future__ import annotations

from dataclasses import dataclass

from simparallel.arguments import at_least


@dataclass(frozen=True)
class World:
    """`nodes` machines with `per_node` ranks each. Rank 0 is the host's process number `first`."""

    per_node: int
    nodes: int = 1
    first: int = 0
    address: str = "127.0.0.1"
    port: int = 29500
    run_id: str = "none"
    role: str = "default"

    def __post_init__(self) -> None:
        at_least("ranks", self.per_node, 1)
        at_least("nodes", self.nodes, 1)

    @property
    def size(self) -> int:
        return self.per_node * self.nodes

    def environment(self, rank: int) -> dict[str, str]:
        """The variables that torchrun gives a rank."""
        node, local = divmod(rank, self.per_node)
        values = {
            "RANK": rank,
            "LOCAL_RANK": local,
            "GROUP_RANK": node,
            "ROLE_RANK": rank,
            "ROLE_NAME": self.role,
            "WORLD_SIZE": self.size,
            "LOCAL_WORLD_SIZE": self.per_node,
            "GROUP_WORLD_SIZE": self.nodes,
            "ROLE_WORLD_SIZE": self.size,
            "MASTER_ADDR": self.address,
            "MASTER_PORT": self.port,
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_MAX_RESTARTS": 0,
            "TORCHELASTIC_RUN_ID": self.run_id,
            "TORCHELASTIC_USE_AGENT_STORE": False,
            "OMP_NUM_THREADS": 1,
        }
        return {name: str(value) for name, value in values.items()}
