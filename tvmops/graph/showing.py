"""A graph as text, and as a Graphviz picture."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import graphviz

from tvmops.core.errors import BadValue, Unavailable
from tvmops.core.files import write_whole
from tvmops.graph.graph import Graph, Node, Value
from tvmops.graph.scopes import Loop, ScopeNode

_PICTURES = ("svg", "png", "pdf")


def as_text(graph: Graph) -> str:
    """One line for each node. A scope calls what it captures by its name outside."""
    numbers = itertools.count()

    def declare(values: Sequence[Value], names: dict[Value, str]) -> str:
        names.update({value: f"%{next(numbers)}" for value in values})
        return ", ".join(f"{names[value]}: {value.spec}" for value in values)

    def lines(graph: Graph, names: dict[Value, str], named: bool) -> Iterator[str]:
        def name(value: Value | None) -> str:
            return "None" if value is None else names.get(value) or _constant(value)

        for node in graph.nodes:
            given = [*map(name, _shown_inputs(node)), *_options(node)]
            yield f"{declare(node.outputs, names)} = {node.op.name}({', '.join(given)})"
            for part, inner, own, captured in _scopes(node):
                inside = {argument: name(value) for argument, value in captured.items()}
                yield f"  {part}({declare(own, inside)}):"
                yield from (f"    {line}" for line in lines(inner, inside, False))
        yield from (f"update {_word(key)} = {name(v)}" for key, v in graph.updates.items())
        results = [f"{_word(key)}=" * named + name(v) for key, v in graph.results.items()]
        yield f"return {', '.join(results)}"

    names = {value: _word(key) for key, value in graph.arguments.items()}
    head = ", ".join(f"{name}: {value.spec}" for value, name in names.items())
    return "\n  ".join([f"graph({head}):", *lines(graph, names, True)])


def as_dot(graph: Graph) -> str:
    """Each loop or branch is a box around its scopes. Dashed edges bring in captured values."""
    picture = graphviz.Digraph(node_attr={"shape": "box", "style": "rounded"})
    numbers = itertools.count()

    def vertex(box: graphviz.Digraph, *label: str, **style: str) -> str:
        name = f"n{next(numbers)}"
        box.node(name, graphviz.nohtml("\\n".join(map(_escaped, label))), **style)
        return name

    def connect(box: graphviz.Digraph, value: Value, head: str, at: Mapping[Value, str]) -> None:
        tail = at.get(value) or vertex(box, _constant(value), shape="plaintext")
        # An edge that is declared in a box would pull both of its ends inside.
        picture.edge(tail, head, style="dashed" if value in borrowed else "solid")

    def cluster(label: str, style: str) -> graphviz.Digraph:
        options = {"label": graphviz.nohtml(_escaped(label)), "style": style, "labeljust": "l"}
        return graphviz.Digraph(f"cluster_{next(numbers)}", graph_attr=options)

    def draw(box: graphviz.Digraph, graph: Graph, at: dict[Value, str]) -> None:
        for node in graph.nodes:
            home = cluster(node.op.name, "bold") if isinstance(node, ScopeNode) else box
            specs = ", ".join(str(value.spec) for value in node.outputs)
            entry = end = vertex(home, node.op.name, *_options(node), *[specs] * (home is box))
            for value in _shown_inputs(node):
                if value is not None:
                    connect(box, value, entry, at)
            if home is not box:
                end = vertex(home, "results", specs)
                for part, inner, own, captured in _scopes(node):
                    picture.edge(draw_scope(home, part, inner, own, captured, at, entry), end)
                box.subgraph(home)
            at.update(dict.fromkeys(node.outputs, end))

    def draw_scope(
        home: graphviz.Digraph,
        part: str,
        inner: Graph,
        own: Sequence[Value],
        captured: Mapping[Value, Value],
        outside: Mapping[Value, str],
        entry: str,
    ) -> str:
        box = cluster(part, "rounded")
        at = {value: vertex(box, str(value.spec), shape="ellipse") for value in own}
        for head in at.values():
            picture.edge(entry, head, style="dotted")
        for argument, value in captured.items():
            at[argument] = outside.get(value) or vertex(box, _constant(value), shape="plaintext")
        borrowed.update(captured)
        draw(box, inner, at)
        end = vertex(box, "return", shape="ellipse")
        for value in inner.ends:
            connect(box, value, end, at)
        if not own:
            picture.edge(entry, end, style="dotted")
        home.subgraph(box)
        return end

    borrowed: set[Value] = set()
    at = {
        v: vertex(picture, key, str(v.spec), shape="ellipse") for key, v in graph.arguments.items()
    }
    draw(picture, graph, at)
    for key, value in zip([*graph.results, *(f"new {key}" for key in graph.updates)], graph.ends):
        connect(picture, value, vertex(picture, key, str(value.spec), shape="ellipse"), at)
    return str(picture.source)


def draw(graph: Graph, path: Path) -> None:
    kind, content = path.suffix.lower().removeprefix("."), as_dot(graph).encode()
    if kind in _PICTURES:
        try:
            content = graphviz.pipe("dot", kind, content, quiet=True)
        except (graphviz.ExecutableNotFound, graphviz.CalledProcessError) as error:
            raise Unavailable(
                f"Graphviz could not draw {path} ({error}); install it "
                "(on Debian: apt-get install graphviz), or draw to a .dot file"
            ) from error
    elif kind not in ("dot", "gv"):
        raise BadValue(f"{path}: a picture's name must end in .svg, .png, .pdf or .dot")
    write_whole(path, content)


def _scopes(node: Node) -> Iterator[tuple[str, Graph, list[Value], dict[Value, Value]]]:
    """Each scope's name, its graph, its own arguments, and what the others stand for."""
    if isinstance(node, ScopeNode):
        own = len(_shown_inputs(node)) - (node.inputs[0] is not None)
        for part, inner in node.form.scopes.items():
            arguments = list(inner.arguments.values())
            yield part, inner, arguments[:own], dict(zip(arguments[own:], node.passed[own:]))


def _shown_inputs(node: Node) -> list[Value | None]:
    inputs = list(node.inputs)
    if isinstance(node, ScopeNode):
        form = node.form
        own = form.carried + form.sequences if isinstance(form, Loop) else 0
        return [value for value in inputs[: 1 + own] if value is not None]
    while inputs and inputs[-1] is None:
        inputs.pop()
    return inputs


def _options(node: Node) -> list[str]:
    """The attributes that differ from their defaults."""
    given = dict(node.attrs)
    defaults = {key: p.default for key, p in node.op.signature.attributes.items()}
    if isinstance(node, ScopeNode) and isinstance(loop := node.form, Loop):
        scan = {"carried": loop.carried, "length": loop.limit, "reverse": loop.reverse}
        given = {"max_steps": loop.limit} if loop.condition else scan
        given["counted"] = node.inputs[0] is not None
        defaults = {"max_steps": None, "reverse": False, "counted": False}
    return [f"{key}={v!r}" for key, v in given.items() if repr(v) != repr(defaults.get(key, ...))]


def _constant(value: Value) -> str:
    assert value.array is not None
    return f"constant({value.spec})" if value.shape else f"{value.dtype}({value.array!s})"


def _word(name: str) -> str:
    return name if name.isidentifier() else repr(name)


def _escaped(text: str) -> str:
    """Graphviz reads backslashes and HTML entities in a label."""
    printable = text if text.isprintable() else repr(text)
    return printable.replace("\\", "\\\\").replace("&", "&amp;")
