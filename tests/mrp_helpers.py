import functools
import json
import random
from dataclasses import replace
from pathlib import Path

import helpers
import torch

import train_mrp
from common.batches import keyed_rng
from common.cli import config
from common.data.skipped import Skipped
from common.distributed import World
from tasks.mrp import demo, graphs, metric, reading
from tasks.mrp.graphs import Edge, Graph, Node
from tasks.mrp.pieces import pieces_of
from tasks.mrp.tokens import Companion, tokenize

SCRIPT = helpers.ROOT / "train_mrp.py"
SHAPE = (
    "--encoder scratch --hidden_size 16 --n_layers 1 --n_attention_heads 2 --hidden_size_ff 16 --char_embedding_size 4 "
    "--n_mixture_components 2 --hidden_size_anchor 6 --hidden_size_edge_presence 6 --hidden_size_edge_label 6 "
    "--hidden_size_edge_attribute 4 --relative_positions 3 --device cpu"
)
TINY = (
    f"{SHAPE} --batch_size 4 --epochs 2 --warmup_steps 2 --encoder_delay_steps 3 --encoder_learning_rate 0.001 "
    "--decoder_learning_rate 0.005 --grad_norm_lr 0.01 --log_every 2"
)
DEMO = f"{TINY} --demo_sentences 30 --run_dir run"
NO_DROPOUT = " ".join(
    f"--dropout_{name} 0"
    for name in (*train_mrp.LOSSES, "transformer", "transformer_attention", "word", "layer", "encoder")
)

call = functools.partial(helpers.call, main=train_mrp.main)
launch = functools.partial(helpers.launch, script=SCRIPT)


def train(*arguments):
    result = call(*arguments)
    assert result.status == 0, result.err
    return result


def parse(*arguments):
    return train_mrp.finalize_args(config.parse(train_mrp.make_parser(), helpers.words(arguments), "mrp"), helpers.CPU)


def write_graphs(name, found):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return helpers.write(name, [json.dumps(graphs.to_json(each)) for each in found])


def read(path):
    return list(reading.read_graphs(path))


def f1(golds, systems):
    return metric.summary(map(metric.compare, golds, systems))["all"]["f"]


def made_up(framework, number, language="eng"):
    """A demo sentence with a graph that has every trait of that framework."""
    amr = replace(demo.sentence(keyed_rng(1, "made up", number), f"s{number}"), framework=framework, language=language)
    if framework == "amr":
        return amr
    words = tokenize(amr.input)[:-1]
    spans, size, graph = [[(x.start, x.end)] for x in words], len(words), replace(amr, nodes=[], edges=[], tops=[0])
    chain = [Edge(at, at + 1, f"ARG{at % 2}") for at in range(size - 1)]
    if framework == "eds":
        graph.nodes = [Node(f"_{x.form.lower()}_n", [], own) for x, own in zip(words, spans, strict=True)]
        graph.nodes.append(Node("named", [("carg", words[0].form)], [(0, words[0].end)]))
        graph.nodes.append(Node("udef_q", [], [(0, words[1].end)]))
        graph.edges = [*chain, Edge(size, 0, "ARG1"), Edge(size + 1, 0, "BV"), Edge(0, 1, "BV")]
    elif framework in ("dm", "psd", "ptg"):
        graph.nodes = [
            Node(x.form.lower(), [("pos", f"P{len(x.form) % 2}")], own) for x, own in zip(words, spans, strict=True)
        ]
        graph.nodes[1].properties.append(("frame", f"ev-w{len(words[1].form)}f{number % 2}"))
        graph.edges, graph.tops = chain[1:], [0, 1][: number % 3]
        if framework == "ptg":
            graph.nodes += [Node(), Node("#Gen")]
            graph.edges += [Edge(size, 0, "PRED"), Edge(0, 1, "ACT", None, [("member", "true"), ("effective", "true")])]
            graph.edges.append(Edge(1, size + 1, "PAT"))
            graph.tops = [size]
    elif framework == "ucca":
        graph.nodes, graph.tops = [*(Node(anchors=own) for own in spans), Node(), Node()], [size]
        graph.edges = [Edge(size + (at > 0), at, "AC"[at % 2]) for at in range(size)]
        graph.edges += [
            Edge(size, size + 1, "H"),
            Edge(size + 1, 0, "A", None, [("remote", "true")]),
            Edge(size + 1, 1, "D"),
        ]
    else:
        labels = None, None, f"{words[1].form.lower()}.n.01", "time.n.08", '"now"', "EQU", "Time", "Agent"
        graph.nodes = list(map(Node, labels))
        links = [
            (0, 1, "NEGATION"),
            (0, 2, "in"),
            (1, 3, "in"),
            (3, 5),
            (5, 4),
            (2, 6),
            (6, 3),
            (1, 6, "in"),
            (2, 7),
            (7, 3),
        ]
        graph.edges = [Edge(*each) for each in links]
    return graph


SDP = """#SDP 2015
#1
1\tThe\tthe\tDT\t-\t+\tq:i-h-h\t_\t_
2\tdogs\tdog\tNNS\t-\t-\tn:x\tBV\tARG1
3\tbark\tbark\tVBP\t+\t+\tv:e-i\t_\t_
4\t.\t.\t.\t-\t-\t_\t_\t_

#2
1\tZoë\tZoë\tNNP\t+\t-\tnamed:x-c
"""


def reviews(count):
    """Records of structured sentiment. Every third has no opinion."""
    records = []
    for number in range(count):
        rng = random.Random(number)
        target = rng.choice(["food", "room", "sea view", "staff"])
        word, polarity = rng.choice([("very good", "Positive"), ("bad", "Negative")]) if number % 3 else ("there", None)
        text = f"The {target} was {word} on day {number} ."
        spans = {"Source": [[], []]}
        for key, part in {"Target": target, "Polar_expression": word}.items():
            spans[key] = [[part], [f"{text.index(part)}:{text.index(part) + len(part)}"]]
        opinions = [spans | {"Polarity": polarity, "Intensity": "Standard"}] if polarity else []
        records.append({"sent_id": f"r{number}", "text": text, "opinions": opinions})
    return records


def shuffled(graph, seed):
    order = random.Random(seed).sample(range(len(graph.nodes)), len(graph.nodes))
    edges = [replace(x, source=order.index(x.source), target=order.index(x.target)) for x in graph.edges[::-1]]
    return replace(
        graph, nodes=[graph.nodes[each] for each in order], edges=edges, tops=list(map(order.index, graph.tops))
    )


def random_model(golds, flags=""):
    """No weight is left at zero, so that every term matters."""
    path = write_graphs("golds.mrp", golds)
    args = parse(SHAPE, flags, "--train_data", path, "--dev_share 0")
    _, dataset, _ = train_mrp.prepare(args, World(helpers.CPU), None)
    torch.manual_seed(0)
    model = train_mrp.Parser(args, dataset.spec)
    with torch.no_grad():
        for param in model.parameters():
            param += 0.3 * torch.randn_like(param)
    return model.eval()


def pieces(model, found: list[Graph]):
    return pieces_of(found, model.spec, model.args, Companion(None), Skipped())


def encoder_folder(kind):
    import tokenizers
    import transformers

    pieces = tokenizers.ByteLevelBPETokenizer()
    pieces.train_from_iterator(
        [made_up("amr", number).input for number in range(50)], 300, special_tokens=["<s>", "</s>"], show_progress=False
    )
    pieces.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 1), ("<s>", 0))
    pieces.save("tokenizer.json")
    transformers.PreTrainedTokenizerFast(tokenizer_file="tokenizer.json").save_pretrained("encoder")
    shape = {
        "hidden_size": 8,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 8,
        "vocab_size": 300,
    }
    shape |= {"d_ff": 8, "d_kv": 4, "d_model": 8, "num_layers": 2} if kind == "t5" else {}
    shape |= {"relative_attention": True, "pos_att_type": ["c2p"]} if kind == "deberta-v2" else {}
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **shape)).save_pretrained("encoder")
    return "encoder"
