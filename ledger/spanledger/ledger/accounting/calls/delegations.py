"""Which calls are a sub-agent's: those of an agent that runs under a tool."""

from collections import defaultdict
from collections.abc import Iterable

from spanledger.ledger.accounting.calls.call import CountedCall
from spanledger.ledger.accounting.trace.tree import Tree, time_order
from spanledger.ledger.facts import Fact


def delegations(tree: Tree, facts: Iterable[Fact]) -> list[Fact]:
    agents = [fact for fact in facts if fact.role == "agent" and tree.above(fact).tool_span]
    return sorted((agent for agent in agents if tree.at(agent).subagent is agent), key=time_order)


def assign_to_subagents(tree: Tree, facts: Iterable[Fact], calls: list[CountedCall]) -> None:
    if not (below_tools := [call for call in calls if call.place.tool_span]):
        return
    under_tool: dict[bytes, list[Fact]] = defaultdict(list)
    for agent in delegations(tree, facts):
        if tool := tree.above(agent).tool_span:
            under_tool[tool.span_id].append(agent)
    for call in below_tools:
        if call.tree is tree and (tool := call.place.tool_span):
            call.subagent = call.place.subagent
            if call.subagent is None or tree.above(call.subagent).tool_span is not tool:
                # Some producers put a sub-agent's work beside its span, not under it.
                start = call.fact.start_ns
                running = [one for one in under_tool.get(tool.span_id, ()) if one.start_ns <= start <= one.end_ns]
                named = [one for one in running if one.agent == call.agent]
                call.subagent = next(iter(named or running), call.subagent)
