"""An example of a hook whose state survives a resume."""

import torch
from torch.nn.utils import parameters_to_vector

from toolkit.engine import HOOK_REGISTRY, HookBase
from toolkit.utils import State


@HOOK_REGISTRY.register(name="template_weight_travel")
class WeightTravel(HookBase):
    """Logs how far the weights have moved since the run began.

    The logged value, `weight_travel`, is the Euclidean distance of all the model's parameters from
    their starting values.

    Args:
        period: how often to log, as a number of steps or a length such as `1ep`.
    """

    def __init__(self, period: int | str = 10) -> None:
        self.period = period
        self.origin: torch.Tensor | None = None

    def _weights(self) -> torch.Tensor:
        return parameters_to_vector(p.detach().flatten() for p in self.trainer.model.parameters())

    def before_train(self) -> None:
        # On resume, load_state_dict has already restored the origin, which must be kept.
        origin = self._weights() if self.origin is None else self.origin
        self.origin = origin.to(self.trainer.device)

    def after_step(self) -> None:
        if self.origin is not None and self.every(self.period):
            self.trainer.log("weight_travel", (self._weights() - self.origin).norm(), "latest")

    def state_dict(self) -> State:
        return {"origin": self.origin}

    def load_state_dict(self, state: State) -> None:
        self.origin = state["origin"]
