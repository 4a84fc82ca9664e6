"""A made-up game of two phases, on which a run checks its code and a stored model is recognised."""

from typing import Any

import numpy as np

from tasks.sl import engine
from tasks.sl.board import POWERS
from tasks.sl.positions import History
from tasks.sl.views import Row, View

CENTRES = {"FRANCE": ["BRE", "MAR", "PAR"], "GERMANY": ["BER", "KIE", "MUN"]}
ORDERS = {
    "S1901M": {
        "FRANCE": ["F BRE - MAO", "A MAR H", "A PAR - PIC"],
        "GERMANY": ["A BER - KIE", "F KIE - DEN", "A MUN - RUH"],
    },
    "F1901M": {
        "FRANCE": ["F MAO - POR", "A MAR - BUR", "A PIC S A MAR - BUR"],
        "GERMANY": ["F DEN H", "A KIE - HOL", "A RUH - BUR"],
    },
}


def game() -> dict[str, Any]:
    """As plain values, which a checkpoint can hold."""
    return {"centres": CENTRES, "orders": ORDERS}


def views_of(probe_game: dict[str, Any]) -> list[View]:
    """One for each phase, with a row for each power that has orders."""
    history = History()
    centres = [probe_game["centres"].get(power, []) for power in POWERS]
    views = []
    for name, orders_by_power in probe_game["orders"].items():
        orders = [orders_by_power.get(power, []) for power in POWERS]
        units = [[" ".join(order.split()[:2]) for order in power_orders] for power_orders in orders]
        state = engine.State(name, units, [{} for _ in POWERS], centres)
        position, _, order_ids = history.read(engine.Phase(state, orders))
        history.note(position, order_ids)
        steps_by_power = [np.flatnonzero(position.powers == power) for power in np.unique(position.powers)]
        rows = [Row(steps, position.targets[steps], np.ones(len(steps))) for steps in steps_by_power]
        views.append(View(position, rows, dss_share=0.0, press=False))
    return views
