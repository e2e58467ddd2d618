"""A model's further outputs are warned of only if the loss may have been meant to use them."""

import pytest
import torch
from torch import nn

from toolkit.engine import fit


class Recurrent(nn.Module):
    def __init__(self, cell, outputs):
        super().__init__()
        self.cell, self.outputs = cell(4, 5, batch_first=True), outputs
        self.head, self.second_head = nn.Linear(5, 3), nn.Linear(5, 2)

    def forward(self, inputs):
        features, state = self.cell(inputs)
        last = features[:, -1]
        logits = self.head(last)
        known = {
            "logits": logits,
            "state": state,
            "features": last,
            "probabilities": logits.softmax(1),
            "penalty": last.square().mean(),
            "second_head": self.second_head(last),
        }
        return tuple(known[name] for name in self.outputs.split())


@pytest.mark.parametrize(
    ("cell", "outputs", "warns"),
    [
        (nn.GRU, "logits state", False),
        (nn.LSTM, "logits state", False),
        (nn.GRU, "logits features state", False),
        (nn.GRU, "features logits", True),
        (nn.GRU, "probabilities logits", True),
        (nn.GRU, "logits penalty", True),
        (nn.GRU, "logits second_head", True),
    ],
)
def test_a_state_beside_the_logits_is_no_warning(cell, outputs, warns, caplog, tmp_path):
    data = torch.randn(16, 6, 4), torch.arange(16) % 3
    fit(Recurrent(cell, outputs), data, val=data, epochs=1, output_dir=tmp_path / "run")
    warnings = {record.getMessage() for record in caplog.records if record.levelname == "WARNING"}
    assert ["use only one" in text for text in warnings] == ([True] if warns else [])
