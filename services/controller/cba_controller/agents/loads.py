"""Reads the nodes' loads from their metrics agents."""

import asyncio
import heapq
import time
from collections.abc import Mapping, Set

from cba_controller.agents.client import AgentClient, check_origin, read_report, version_of
from cba_controller.agents.discovery import AgentPool, is_awake
from cba_controller.agents.http import Malformed
from cba_controller.model import Load, Node, Phase, PowerError
from cba_shared.models import LoadReport

READERS = 200
IN_TURN = 30
"""How many of the loads that no decision waits for are read again at each poll, oldest first."""


class LoadReader:
    """Asks the metrics agents, and remembers what each said last."""

    def __init__(self, client: AgentClient, pool: AgentPool, timeout: float) -> None:
        self._client = client
        self._pool = pool
        self._timeout = timeout
        self._last: Mapping[str, Load | None] = {}

    async def read(
        self, nodes: Mapping[str, Node], wanted: Set[str] | None
    ) -> tuple[Mapping[str, Load | None], Mapping[str, str]]:
        """Returns the loads (None where an agent gave no good reply) and the malformed replies, by node.

        It reads the `wanted` loads, the unknown ones and a few more. None means that all are wanted.
        """
        awake = (pod.node for pod in self._pool.pods() if pod.node in nodes and is_awake(nodes[pod.node]))
        loads: dict[str, Load | None] = dict.fromkeys(awake)
        running = self._pool.running()
        if wanted is not None:
            known = {
                n: load for n in loads if n in running and n not in wanted and (load := self._last.get(n))
            }
            oldest = heapq.nsmallest(IN_TURN, known, key=lambda name: known[name].read_at)
            loads |= known | dict.fromkeys(oldest)
        problems: dict[str, str] = {}
        unread = [agent for name, agent in running.items() if name in loads and loads[name] is None]

        turn = asyncio.Lock()

        async def read_some() -> None:
            while unread:
                agent = unread.pop()
                # Start one request per turn of the event loop, so that a wake does not queue behind hundreds.
                async with turn:
                    await asyncio.sleep(0)
                try:
                    reply = await self._client.ask(agent, "/load", self._timeout)
                    check_origin(agent, reply, nodes[agent.node])
                    report = read_report(agent, "/load", reply, LoadReport)
                    version = version_of(reply.version, is_ours=report.load1 is not None)
                    loads[agent.node] = Load(report.load15, report.cpu_count, time.time(), version)
                except Malformed as error:
                    problems[agent.node] = str(error)
                except PowerError:
                    continue  # Its load stays unknown, which the plan reports.

        await asyncio.gather(*(read_some() for _ in range(min(READERS, len(unread)))))
        self._last = loads
        if wanted is None:
            return loads, problems
        # A node that turns Ready before the next poll must not pass for one that has no agent.
        # One that is stopping is left out, as an unknown load would call its power-off off.
        with_agent = (nodes[pod.node] for pod in self._pool.pods() if pod.node in nodes)
        unknown = (node.name for node in with_agent if node.state.phase is not Phase.STOPPING)
        return dict.fromkeys(unknown) | loads, problems
