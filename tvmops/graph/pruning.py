"""Removes from loops and branches the work that is done twice or that nothing uses."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from tvmops.graph.graph import Graph, Node, Value, nodes_behind
from tvmops.graph.scopes import Branch, Form, Loop, ScopeNode, has_scopes, scope


def prune_scopes(graph: Graph) -> Graph:
    """Each scope keeps only the results, carried values and arguments that the outputs need."""
    if not has_scopes(graph):
        return graph
    graph = share_tapes(graph)
    live, narrowed = set(graph.ends), {}
    for node in reversed(graph.nodes):
        used = [n for n, value in enumerate(node.outputs) if value in live]
        if used and isinstance(node, ScopeNode):
            _, taken, _ = narrowed[node] = _narrowed(node.form, used)
            live.update(
                v for v in (node.inputs[0], *(node.passed[n] for n in taken)) if v is not None
            )
        elif used:
            live.update(node.operands)
    originals = iter(graph.nodes)

    def rule(node: Node) -> Sequence[Value]:
        original = next(originals)
        if not isinstance(original, ScopeNode) or original not in narrowed:
            return node.outputs
        form, taken, given = narrowed[original]
        made = ScopeNode(form, [node.inputs[0], *(node.inputs[1 + n] for n in taken)])
        new = dict(zip(given, made.outputs))
        return [new.get(n, old) for n, old in enumerate(node.outputs)]

    return graph.rewritten(rule)


def share_tapes(graph: Graph) -> Graph:
    """Where a gradient runs a loop again to fill a tape, that one run serves both."""

    def key(form: Form | None, node: Node) -> tuple[object, ...]:
        return form, *map(id, node.inputs)

    loops = [n for n in graph.nodes if isinstance(n, ScopeNode) and isinstance(n.form, Loop)]
    longer = {key(n.form.untaped, n): n.form for n in loops if isinstance(n.form, Loop)}
    originals, made = iter(graph.nodes), dict[object, ScopeNode]()

    def rule(node: Node) -> Sequence[Value]:
        original = next(originals)
        if not isinstance(node, ScopeNode) or not isinstance(form := node.form, Loop):
            return node.outputs
        results = len(form.body.ends)
        while key(form, original) in longer:
            form = longer[key(form, original)]
        outputs = made.setdefault(key(form, original), ScopeNode(form, node.inputs)).outputs
        return [*outputs[:results], *outputs[len(form.body.ends) :]]

    return graph.rewritten(rule) if loops else graph


def _narrowed(form: Form, used: list[int]) -> tuple[Form, list[int], list[int]]:
    """The smaller form, and which of the old arguments and outputs it has."""
    if isinstance(form, Branch):
        sides = [_giving(side, used) for side in (form.if_false, form.if_true)]
        taken = sorted(_arguments_read(sides[0]) | _arguments_read(sides[1]))
        return Branch(form.name, *(_taking(side, taken) for side in sides)), taken, used

    condition = form.condition and prune_scopes(form.condition)
    results = len(form.body.ends)
    tested = _arguments_read(condition) if condition else set()
    needed = {n for n in used if n < results} | {n for n in tested if n < form.carried}
    given = sorted(with_what_they_carry(form, needed))
    body = _giving(form.body, given)
    carried = [n for n in given if n < form.carried]
    taken = sorted({*carried, *tested, *_arguments_read(body)})
    smaller = replace(
        form,
        body=_taking(body, taken),
        condition=condition and _taking(condition, taken),
        carried=len(carried),
        sequences=sum(form.carried <= n < form.carried + form.sequences for n in taken),
        untaped=None,
    )
    return smaller, taken, [*given, results]


def with_what_they_carry(loop: Loop, results: Collection[int]) -> set[int]:
    """Those results of the body, and the carried values that they depend on at any later step."""
    needed = set(results)
    while True:
        read = _arguments_read(loop.body, [loop.body.ends[n] for n in needed])
        if not (more := {n for n in read if n < loop.carried} - needed):
            return needed
        needed |= more


def _arguments_read(graph: Graph, ends: Sequence[Value] | None = None) -> set[int]:
    ends = graph.ends if ends is None else ends
    read = {*ends, *(value for node in nodes_behind(ends) for value in node.operands)}
    return {n for n, value in enumerate(graph.arguments.values()) if value in read}


def _giving(graph: Graph, results: Sequence[int]) -> Graph:
    return prune_scopes(scope(list(graph.arguments.values()), [graph.ends[n] for n in results]))


def _taking(graph: Graph, arguments: Sequence[int]) -> Graph:
    old = list(graph.arguments.values())
    return scope([old[n] for n in arguments], graph.ends)
