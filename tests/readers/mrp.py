import mrp_helpers

from readers.sample import TEXT, Reader, lines
from tasks.mrp import graphs, metric, notation, tokens
from tasks.mrp import reading as mrp_reading


def meanings(path):
    found = list(mrp_reading.read_graphs(path))
    for each in found:  # whatever is read must also be scored and written
        metric.compare(each, each, thorough=False), notation.write(each), notation.dot(each)
    return [graphs.to_json(each) | {"time": None} for each in found]


def sentences(path):
    found = mrp_reading.entries([path], "utf-8", text_allowed=True)
    return [tokens.tokenize(each.input) for each in found if each.input]


BANK = [mrp_helpers.made_up(framework, 1) for framework in ("amr", "eds", "ucca")]


READERS = {
    "graphs.jsonl": Reader(meanings, lines(*map(graphs.to_json, BANK))),
    "penman.txt": Reader(
        meanings,
        "# ::id 1\n# ::snt Zoë does not want to go\n(w / want-01 :polarity -\n"
        '  :ARG0 (p / person :name (n / name :op1 "Zoë"))'
        "\n  :ARG1 (g / go-02 :ARG0 p))\n\n# ::id 2\n# ::snt Sad boy\n(b / boy :domain-of (s / sad))\n",
    ),
    "opinions.jsonl": Reader(meanings, lines(*mrp_helpers.reviews(3))),
    "meanings.sbn": Reader(meanings, 'Zoë won!\tfemale.n.02 Name "Zoë" win.v.01 Agent -1\nNo.\tNEGATION <1 be.v.01\n'),
    "dm.sdp": Reader(meanings, mrp_helpers.SDP),
    "sentences.txt": Reader(sentences, TEXT),
}
