"""What an Inspect task can say about its sandboxes."""

from collections.abc import Mapping
from datetime import timedelta
from pathlib import PurePath
from typing import Any, Literal, Self

from pydantic import BaseModel, field_validator

from ..aio import Sandbox, Sandboxes
from ..sandbox import v1

DOCKER_FILES = [
    "compose.yaml",
    "compose.yml",
    "docker-compose.yaml",
    "docker-compose.yml",
    "Dockerfile",
]


class BerthConfig(BaseModel, frozen=True, extra="forbid"):
    """The fields are those of `Sandboxes.create`, unless they say otherwise."""

    image: str = ""
    user: str = ""
    workdir: str = ""
    snapshot_id: str = ""
    prepare: str = ""
    """A script to run once. Every sample starts from a copy of the files that it leaves."""
    network: Literal["none", "packages", "open"] = "none"
    allowed_hosts: tuple[str, ...] = ()
    variables: tuple[tuple[str, str], ...] | Mapping[str, str] = ()
    memory_bytes: int = 0
    cpus: float = 0
    processes: int = 0
    disk_bytes: int = 0
    lifetime: timedelta = timedelta(days=1)
    """After this long a sandbox is deleted, even if Inspect was killed before it could do that."""

    @field_validator("variables")
    @classmethod
    def _as_pairs(cls, variables: Any) -> tuple[tuple[str, str], ...]:
        # Inspect hashes a configuration.
        return tuple(sorted(dict(variables).items()))

    @classmethod
    def of(cls, config: BaseModel | str | None) -> Self:
        """A string is the name of an image."""
        if isinstance(config, cls):
            return config
        if isinstance(config, BaseModel):
            raise TypeError(f"Berth takes a BerthConfig or an image, not a {type(config).__name__}")
        if config and PurePath(config).name.endswith(tuple(DOCKER_FILES)):
            raise ValueError(
                f"Berth does not read {config}; build its image, and name that: "
                'sandbox=("berth", "IMAGE")'
            )
        return cls(image=config or "")

    async def create(self, sandboxes: Sandboxes, labels: Mapping[str, str]) -> Sandbox:
        return await sandboxes.create(
            image=self.image,
            user=self.user,
            workdir=self.workdir,
            snapshot_id=self.snapshot_id,
            network=self._network(),
            variables=dict(self.variables),
            resources=v1.Resources(
                memory_bytes=self.memory_bytes,
                cpus=self.cpus,
                processes=self.processes,
                disk_bytes=self.disk_bytes,
            ),
            labels=labels,
            lifetime=self.lifetime,
        )

    def _network(self) -> v1.Network:
        if self.network == "open":
            return v1.Network(mode=v1.NETWORK_MODE_OPEN)
        if self.network == "none" and not self.allowed_hosts:
            return v1.Network(mode=v1.NETWORK_MODE_NONE)
        return v1.Network(
            mode=v1.NETWORK_MODE_LIMITED,
            allowed_hosts=self.allowed_hosts,
            allow_package_managers=self.network == "packages",
        )
