"""What the translation loop counts beyond the common tally: the epoch's loss, and epochs without a gain."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from common import stream
from common.distributed import World


class Tally(stream.Tally):
    def __init__(self, world: World) -> None:
        super().__init__(world, "tokens", validated_step=-1)
        self.epochs_without_gain, self._gained = 0, False
        self._in_epoch = stream.Tally(world, "tokens")

    def add(self, values: Mapping[str, stream.Value], norm: Tensor, items: int) -> None:
        super().add(values, norm, items)
        self._in_epoch.add({"epoch_train_loss": values["train_loss"]}, norm, items)

    def count_patience(self, gained: bool, epoch_ended: bool) -> dict[str, float]:
        """After a validation. Returns the training loss of the epoch so far, if it has any."""
        trained = self._in_epoch.means()
        self._gained |= gained
        if self._gained:
            self.epochs_without_gain = 0
        if epoch_ended:
            self.epochs_without_gain += not self._gained
            self._in_epoch.sums, self._gained = {}, False
        return trained

    def restart_patience(self) -> None:
        self.epochs_without_gain, self._gained, self.validated_step = 0, False, -1

    def state_dict(self) -> dict[str, Any]:
        patience = {"epochs_without_gain": self.epochs_without_gain, "gained": self._gained}
        return super().state_dict() | patience | {"in_epoch": self._in_epoch.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._in_epoch.load_state_dict(state["in_epoch"])
        self.epochs_without_gain, self._gained = state["epochs_without_gain"], state["gained"]
