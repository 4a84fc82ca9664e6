import math

import torch

from common.logs import Tally


def test_a_tally_takes_means_and_sums_with_counts_and_leaves_out_skipped_updates():
    tally, resumed = Tally("tokens"), Tally("tokens")
    tally.add({"mean": 1.0, "pair": (torch.tensor(6.0), 1), "rare": (0.0, 0)}, torch.tensor(1.0), 10)
    tally.add({"mean": math.nan, "pair": (math.inf, 5)}, torch.tensor(math.nan), 10)
    resumed.load_state_dict(tally.state_dict())
    resumed.add({"mean": torch.tensor(2.0), "pair": (2.0, 3)}, torch.tensor(1.0), 10)
    report = resumed.report()
    assert report.pop("tokens_per_second") > 0 and report == {"mean": 1.5, "pair": 2.0}
    assert resumed.means() == {}
