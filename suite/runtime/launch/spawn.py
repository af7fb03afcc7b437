"""How each kind of worker is started."""

from __future__ import annotations

import contextlib
import json
import secrets
import socket
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass

from suite.devices import kinds
from suite.errors import CannotJudgeError
from suite.runtime.launch.servers import BOOT, Server
from suite.runtime.launch.worker import worker_name
from suite.schema.case import Case
from suite.schema.messages import REPEATING, WORKER_VARIABLE, Role
from suite.trace import collective_calls
from suite.trace.channel import Address
from suite.trace.collective_calls import CollectiveCall


@dataclass(frozen=True)
class Child:
    """A process that a server started: one worker, or Paddle's launcher with a node's ranks."""

    node: int
    pid: int
    workers: tuple[str, ...]


class Spawner:
    def __init__(self, case: Case, nodes: list[Server], controller: Address, devices: list[str]) -> None:
        self._case, self._nodes, self._controller, self._devices = case, nodes, controller, devices
        self._folder = secrets.token_hex(4)
        self._ports = contextlib.ExitStack()
        self.children: list[Child] = []

    def helper(self, role: Role, number: int = 0, beside: int | None = None) -> None:
        """`beside` is the rank whose node it shares, and whose device unless `verify.device` gives it another."""
        case, each = self._case, self._case.ranks_per_node
        node, position = divmod(number % each if beside is None else beside, each)
        if spare := range(case.most_ranks_per_node, len(self._devices)):
            position = spare[position * len(spare) // each]
        variables = kinds.variables(case.device) | self._selection(position, node)
        if role in REPEATING and case.verify.device == "cpu":
            variables = kinds.variables("cpu") | {"CUDA_VISIBLE_DEVICES": ""}
        arguments = None if case.on_host else [str(BOOT), "process"]
        self._spawn(node, role, (worker_name(role, number),), variables, arguments, number)

    def ranks(self) -> None:
        case = self._case
        master = f"{case.launcher.host}:{self._reserve_port()}"
        variables = kinds.variables(case.device)
        if case.forks:
            self._forked(master, variables)
        else:
            for node in range(len(self._nodes)):
                self._through_launcher(node, master, variables)

    def _forked(self, master: str, variables: dict[str, str]) -> None:
        size = str(self._case.world_size)
        endpoints = [f"{self._case.launcher.host}:{self._reserve_port()}" for _ in range(self._case.world_size)]
        shared = dict.fromkeys(["PADDLE_TRAINERS_NUM", "PADDLE_GLOBAL_SIZE", "PADDLE_LOCAL_SIZE"], size)
        shared |= {"PADDLE_MASTER": master, "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints), "PADDLE_NNODES": "1"}
        for rank, endpoint in enumerate(endpoints):
            names = "PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK", "PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE"
            own = dict.fromkeys(names, str(rank)) | {"PADDLE_CURRENT_ENDPOINT": endpoint} | self._selection(rank)
            self._spawn(0, "rank", (worker_name("rank", rank),), variables | shared | own, None)

    def _through_launcher(self, node: int, master: str, variables: dict[str, str]) -> None:
        count = self._case.ranks_per_node
        # Only this node's devices are claimed; on another, the launcher takes the first ones.
        devices = () if node else self._devices[:count]
        arguments = launcher_arguments(self._case, node, self._host(node), master, devices)
        names = tuple(worker_name("rank", node * count + local) for local in range(count))
        if self._case.device == "cpu":
            # The launcher hands each rank an entry of this list, even on CPU. CUDA takes -1 for no device.
            variables = variables | {"CUDA_VISIBLE_DEVICES": ",".join(["-1"] * count)}
        self._spawn(node, "rank", names, variables, arguments)

    def _selection(self, position: int, node: int = 0) -> dict[str, str]:
        """Of a process that Paddle's launcher does not start: one of the claimed devices."""
        if (device := self._case.device) == "cpu":
            return {}
        if node:
            return kinds.selection(device, position)
        return kinds.selection(device, self._nodes[0].build.devices(device).index(self._devices[position]))

    def _spawn(
        self,
        node: int,
        role: Role,
        names: tuple[str, ...],
        variables: dict[str, str],
        arguments: list[str] | None,
        number: int = 0,
    ) -> None:
        folder = self._scratch(node)
        place = {"node": node, "network": (self._host(node), self._case.launcher.interface), "scratch": folder}
        given = json.dumps({"address": asdict(self._controller), "role": role, "number": number, **place})
        pid = self._nodes[node].ask("spawn", variables | {WORKER_VARIABLE: given}, folder, arguments)
        self.children.append(Child(node, pid, names))

    def _host(self, node: int) -> str:
        return self._nodes[node].host if node else socket.gethostbyname(self._case.launcher.host)

    def _scratch(self, node: int) -> str:
        return f"{self._nodes[node].scratch}/{self._folder}"

    def _reserve_port(self) -> int:
        """Bound but not listening: Paddle can still take the port, and the kernel offers it to nobody else."""
        holder = self._ports.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((self._case.launcher.host, 0))
        return holder.getsockname()[1]

    def statuses(self) -> dict[Child, int]:
        """Of the children that have ended."""
        ended = [server.ask("ended", self._pids(node)) for node, server in enumerate(self._nodes)]
        return {child: ended[child.node][child.pid] for child in self.children if child.pid in ended[child.node]}

    def collectives(self, rank: int) -> list[CollectiveCall]:
        node = rank // self._case.ranks_per_node
        file = collective_calls.file_of(self._scratch(node), rank)
        return collective_calls.read(self._nodes[node].ask("read", file))

    def stop(self, spare: Collection[str] = ()) -> None:
        for node, server in enumerate(self._nodes):
            server.ask("stop", self._pids(node, spare))
        self.children = [child for child in self.children if set(spare) & set(child.workers)]

    def _pids(self, node: int, without: Collection[str] = ()) -> list[int]:
        return [child.pid for child in self.children if child.node == node and set(without).isdisjoint(child.workers)]

    def close(self) -> None:
        self._ports.close()
        for node, server in enumerate(self._nodes):
            with contextlib.suppress(CannotJudgeError):  # a dead server's workers died with it
                server.ask("stop", self._pids(node))
                server.ask("remove", self._scratch(node))


def launcher_arguments(case: Case, node: int, host: str, master: str, devices: Sequence[str]) -> list[str]:
    # Without --host and --master, the launcher takes its address from the host name.
    options: dict[str, object] = {"host": host, "master": master, "log_dir": "logs"}
    options |= {"nnodes": case.nodes, "rank": node, "nproc_per_node": case.ranks_per_node}
    options |= {"devices": ",".join(devices)} if devices else {}
    flags = [part for name, value in options.items() for part in (f"--{name}", str(value))]
    return [str(BOOT), "launcher", *flags, str(BOOT), "process"]
