"""Direct preference optimization (Rafailov et al., 2023, arXiv:2305.18290).

To try a preference method of your own, copy this file, change the name and `compare`, and add the
copy to `PLUGINS`.
"""

from torch.nn.functional import logsigmoid

from toolkit.config import CfgNode
from toolkit.tasks import TASK_REGISTRY
from toolkit.utils import Info
from toolkit_language.preference import PreferenceTask

from .data.corpus import Batch
from .preference import Values


@TASK_REGISTRY.register("dpo")
class DirectPreferenceTask(PreferenceTask):
    """Makes each chosen response likelier than its rejected one, relative to the starting model.

    Args:
        cfg: The run's config.
        info: Facts about the training data, including the tokenizer, as `describe` returns them.
        beta: The scale of the rewards. A larger one keeps the model nearer to where it started.
    """

    def __init__(self, cfg: CfgNode, info: Info, beta: float = 0.1) -> None:
        super().__init__(cfg, info)
        self.beta = beta

    def compare(self, batch: Batch) -> Values:
        """Return each pair's loss, the margin between its rewards, and whether that is positive."""
        chosen_before, rejected_before = self.log_probs(batch, reference=True)
        chosen, rejected = self.log_probs(batch)
        margin = self.beta * ((chosen - chosen_before) - (rejected - rejected_before))
        return {"loss": -logsigmoid(margin), "margin": margin, "accuracy": margin > 0}
