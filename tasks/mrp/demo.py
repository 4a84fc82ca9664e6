"""A synthetic graph bank for the demo: a small grammar of English, with AMR-like graphs."""

import json
from pathlib import Path

import numpy as np

from common.batches import keyed_rng
from common.cli.errors import RunError
from common.storage import files
from tasks.mrp.graphs import Edge, Graph, Node, to_json

NOUNS = "dog", "cat", "farmer", "sailor", "robot", "teacher", "child", "fox", "baker", "king", "queen", "pilot"
ADJECTIVES = "old", "small", "red", "happy", "clever", "quiet"
NAMES = "Ada", "Boris", "Clara", "Dmitri", "Elif", "Farid", "Greta", "Hiro"
VERBS = "follow", "greet", "help", "call", "paint", "visit", "warn", "thank"
WISHES = "want", "need", "plan"
PLACES = "garden", "forest", "city", "market"
MOST_SENTENCES = 1_000_000  # the grammar has only a few times as many
EXAMPLE = "The clever fox wants to visit Greta in the forest."


def write(cache_dir: Path, sentences: int) -> Path:
    """A folder with train.mrp, and a tenth as many other sentences in each of dev.mrp and test.mrp."""
    folder = cache_dir / f"mrp-demo-{sentences}"
    held = max(1, sentences // 10)
    graphs: dict[str | None, Graph] = {}
    rng = keyed_rng(0, "sentences")
    while len(graphs) < sentences + 2 * held:
        graph = sentence(rng, f"synthetic-{len(graphs)}")
        graphs.setdefault(graph.input, graph)
    lines = [json.dumps(to_json(graph) | {"time": "2020-01-01"}) + "\n" for graph in graphs.values()]
    for name, part in (("dev", lines[:held]), ("test", lines[held : 2 * held]), ("train", lines[2 * held :])):
        path = folder / f"{name}.mrp"
        text = "".join(part)
        if path.is_file() and path.read_bytes().splitlines() == text.encode().splitlines():
            continue
        files.make_folder(folder)
        try:
            files.write_text(path, text)
        except OSError as error:
            raise RunError(f"{path}: could not be written ({error.strerror}); use another --cache_dir") from error
    return folder


def sentence(rng: np.random.Generator, name: str) -> Graph:
    graph = Graph(name, framework="amr", language="eng")
    words = list[str]()

    def node(label: str, **edges: int) -> int:
        graph.nodes.append(Node(label))
        graph.edges += [Edge(len(graph.nodes) - 1, target, role) for role, target in edges.items()]
        return len(graph.nodes) - 1

    def someone() -> int:
        if rng.random() < 0.25:
            words.append(str(rng.choice(NAMES)))
            person = node("person", name=(called := node("name")))
            graph.nodes[called].properties.append(("op1", words[-1]))
            return person
        adjective = [str(rng.choice(ADJECTIVES))] * (rng.random() < 0.4)
        noun = str(rng.choice(NOUNS))
        words.extend(["the", *adjective, noun])
        return node(noun, mod=node(adjective[0])) if adjective else node(noun)

    subject = someone()
    verb = str(rng.choice(VERBS))
    wish = str(rng.choice(WISHES)) if rng.random() < 0.4 else None
    negated = rng.random() < 0.25
    words += ["does", "not", wish or verb] if negated else [f"{wish or verb}s"]
    words += ["to", verb] if wish else []
    top = event = node(f"{verb}-01", ARG0=subject, ARG1=someone())
    if rng.random() < 0.3:
        words += ["in", "the", str(rng.choice(PLACES))]
        graph.edges.append(Edge(event, node(words[-1]), "location"))
    if wish:
        top = node(f"{wish}-01", ARG0=subject, ARG1=event)
    graph.nodes[top].properties += [("polarity", "-")] * negated
    text = " ".join(words)
    graph.input = f"{text[0].upper()}{text[1:]}."
    graph.tops = [top]
    return graph
