"""Positions as players type them."""

import json

import pytest
from helpers import write
from hypothesis import given
from hypothesis import strategies as st
from sl_helpers import state

from common.cli.errors import InputError
from tasks.sl import reading, spelling, typed
from tasks.sl.board import POWERS, geography, standard_map
from tasks.sl.engine import BadGame

UNITS = {"FRANCE": ["A BUR", "F MAO"], "RUSSIA": ["F STP/NC"]}
CENTRES = {"FRANCE": ["PAR", "BRE"], "RUSSIA": ["STP", "NWY"]}
FULL_NAMES = {short: name.title() for name, short in standard_map().loc_name.items()}


def states(lines):
    return [game.phases[0].state for game in reading.read_games(str(write("position.txt", lines)))]


@pytest.mark.parametrize(
    "lines",
    [
        ["F1904M", "France: A BUR, F MAO", "Russia: F STP/NC", "France centres: PAR BRE", "Russia centres: STP, NWY"],
        [
            *("\ufeffMy game at the club\r", "", "Phase: Fall 1904  # after lunch\r", "Units:"),
            *("FRANCE : Army Burgundy; fleet Mid-Atlantic Ocean.", "russia\tF St. Petersburg (north coast)"),
            *("Italy: none", "Supply centers", "France: Paris, Brest,", "Russia: St Petersburg, Norway"),
        ],
        [
            json.dumps(
                {"phase": "autumn 1904", "units": UNITS | {"FRANCE": ["A Burgundy", "F MAO"]}, "centres": CENTRES}
            )
        ],
        json.dumps({"Phase": "f1904m", "units": UNITS, "centers": CENTRES}, indent=1).splitlines(),
    ],
)
def test_the_ways_to_write_one_position(lines):
    assert states(lines) == [state("F1904M", UNITS, CENTRES)]


def test_several_positions_a_retreat_and_centres_that_are_not_given():
    lines = ["S1902R", "France: A MUN", "Germany retreats: A Munich - Tyrolia or BOH", "S1903", "Italy: A MAR, F ION"]
    retreat, movement = states(lines)
    centres = {"FRANCE": ["BRE", "MAR", "MUN", "PAR"], "GERMANY": ["BER", "KIE"]}
    assert retreat == state("S1902R", {"FRANCE": ["A MUN"]}, centres, {"GERMANY": {"A MUN": ["TYR", "BOH"]}})
    assert movement == state("S1903M", {"ITALY": ["A MAR", "F ION"]}, {"ITALY": ["MAR", "NAP", "ROM", "VEN"]})


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["France: A PAR"], "line 1: a line with the phase comes first"),
        (["F1904M"], "line 1: no units"),
        (["F1904M", "France: A MUN", "", "Germany: A Munich"], "line 4: .*two units share MUN"),
        (["F1904M", "France: A Atlantis"], "line 2: .*'A ATLANTIS' is no unit"),
        (["F1904M", "France: F Spain"], "line 2: .*'F SPA' is no unit"),
        (["F1904M", "France: A PAR", "Prussia: A BER"], "line 3: 'Prussia: A BER' should be"),
        (["F1904M", "France: A PAR", "France centres: Bergen"], "line 3: .*'BERGEN' is no supply centre"),
        (["F1904M", "France: A PAR", "Italy: A ROM", "France centres: PAR"], "ITALY has units, and no line of centres"),
        (["Winter 1904", "France: A PAR"], "builds follow from the centres"),
        (["F1904R", "France: A PAR"], "a retreat phase"),
        (["F1904R", "France: A PAR", "Italy retreats: A PAR - ROM"], "line 3: A PAR cannot reach 'ROM'"),
        (['{"phase": "F1904M", "units": {"FRANCE": ["*A PAR"]}}'], "marks a dislodged unit"),
        (['{"phase": "soon", "units": {}}'], "`phase` is 'soon'"),
        (['{"phase": "F1904M", "units": {}}'], "has no `centers`"),
    ],
)
def test_a_faulty_position_is_named_by_its_line(lines, message):
    with pytest.raises(InputError, match=f"position.txt.*{message}"):
        states(lines)


def test_every_place_reads_by_its_full_name():
    assert {short: spelling.tidy(name) for short, name in FULL_NAMES.items()} == {name: name for name in FULL_NAMES}
    assert spelling.tidy("Fleet North Sea convoys Army London - Norway") == "F NTH C A LON - NWY"


@given(st.data())
def test_a_position_that_is_written_out_reads_back(data):
    units = st.lists(st.sampled_from(sorted(geography().units)), min_size=1, max_size=20, unique_by=lambda u: u[2:5])
    by_power = {}
    lines = ["Spring 1905"]
    for unit in data.draw(units):
        power = data.draw(st.sampled_from(POWERS))
        by_power.setdefault(power, []).append(unit)
        lines.append(f"{power.title()}: {data.draw(st.sampled_from([unit, unit[:2] + FULL_NAMES[unit[2:]]]))}")
    (section,) = typed.sections(enumerate(lines, 1))
    assert typed.parse(section, "drawn").phases[0].state.units == state("S1905M", by_power).units


@given(st.lists(st.sampled_from(["France", " retreats", " centres", ":", "A MUN", " - ", ",", "\n", "BOH", "/", "é"])))
def test_any_text_reads_or_is_refused_with_a_line(parts):
    for section in typed.sections(enumerate(["F1904M", *"".join(parts).split("\n")], 1)):
        try:
            assert any(typed.parse(section, "drawn").phases[0].state.units)
        except BadGame as problem:
            assert problem.detail.startswith("line ")
