"""Scripts as researchers write them, each with `fit` beside the plain loop that it must equal.

A script takes `plain`, trains in one of the two ways, and returns its model. Run as a program, this
file compares the two ways on two processes.
"""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from toolkit.engine import fit, launch
from toolkit.tasks import Task
from toolkit.utils import UserError

SCRIPTS = []
FLAT = {"scheduler": "constant", "epochs": 2}


def script(function):
    SCRIPTS.append(function)
    return function


def loop(loader, loss_of, optimizer, epochs=2, after_step=None, after_epoch=None):
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            loss_of(batch).backward()
            optimizer.step()
            if after_step:
                after_step()
        if after_epoch:
            after_epoch()


def mlp(inputs=4, outputs=3):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def points(count=21):
    inputs = torch.randn(count, 4)
    return inputs, inputs[:, :3].argmax(1)


@script
def mnist_example(plain):
    """A seeded shuffle, a last partial batch, and a scheduler that counts epochs."""
    model = nn.Sequential(
        nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 3), nn.LogSoftmax(1)
    )
    data = TensorDataset(torch.randn(23, 1, 6, 6), torch.randint(3, (23,)))
    loader = DataLoader(data, 8, shuffle=True, generator=torch.Generator().manual_seed(5))
    optimizer = torch.optim.Adadelta(model.parameters())
    scheduler = lr_scheduler.StepLR(optimizer, 1, 0.7)
    if plain:
        loop(loader, lambda b: F.nll_loss(model(b[0]), b[1]), optimizer, 3, None, scheduler.step)
    else:
        by_epoch = {"scheduler": scheduler, "interval": "epoch"}
        fit(model, loader, loss=F.nll_loss, optimizer=optimizer, scheduler=by_epoch, epochs=3)
    return model


@script
def autoencoder(plain):
    """Its last batch has one sample, which two processes cannot divide."""
    model, loader = mlp(4, 4), DataLoader(torch.randn(17, 4), 8)
    optimizer = SGD(model.parameters(), 0.1, momentum=0.9)

    def step(model, batch):
        return {"error": F.mse_loss(model(batch), batch), "size": model[0](batch).square().mean()}

    if plain:
        loop(loader, lambda batch: sum(step(model, batch).values()), optimizer)
    else:
        fit(model, loader, step=step, optimizer=optimizer, **FLAT)
    return model


@script
def sample_weights(plain):
    model, (inputs, labels) = mlp(), points()
    rows = [{"x": x, "y": y, "w": torch.rand(())} for x, y in zip(inputs, labels, strict=True)]
    loader, optimizer = DataLoader(rows, 6, drop_last=True), SGD(model.parameters(), 0.1)

    def step(model, batch):
        return (
            F.cross_entropy(model(batch["x"]), batch["y"], reduction="none") * batch["w"]
        ).mean()

    if plain:
        loop(loader, lambda batch: step(model, batch), optimizer)
    else:
        fit(model, loader, step=step, optimizer=optimizer, **FLAT)
    return model


@script
def graphs(plain):
    def collate(graphs):
        nodes, edges, targets = zip(*graphs, strict=True)
        pooling = torch.block_diag(*(torch.ones(1, len(each)) for each in nodes))
        return torch.cat(nodes), torch.block_diag(*edges), pooling, torch.stack(targets)

    def step(model, batch):
        nodes, edges, pooling, targets = batch
        return F.l1_loss(pooling @ model(edges @ nodes), targets)

    model = mlp(4, 1)
    data = [(torch.randn(n, 4), torch.rand(n, n), torch.randn(1)) for n in range(2, 12)]
    loader, optimizer = DataLoader(data, 4, collate_fn=collate), SGD(model.parameters(), 0.01)
    if plain:
        loop(loader, lambda batch: step(model, batch), optimizer)
    else:
        fit(model, loader, step=step, optimizer=optimizer, **FLAT)
    return model


@script
def one_cycle_on_a_part(plain):
    model, data = mlp(), TensorDataset(*points(30))
    sampler = SubsetRandomSampler(range(5, 25), torch.Generator().manual_seed(1))
    loader, optimizer = DataLoader(data, 8, sampler=sampler), torch.optim.Adam(model.parameters())
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.05, epochs=3, steps_per_epoch=len(loader))
    if plain:
        loop(loader, lambda b: F.cross_entropy(model(b[0]), b[1]), optimizer, 3, scheduler.step)
    else:
        fit(model, loader, optimizer=optimizer, scheduler=scheduler, epochs=3)
    return model


@script
def plateau(plain):
    """The training loss falls while that of the validation, with other labels, soon does not."""
    model, (inputs, labels) = mlp(), points()
    loader, val = DataLoader(TensorDataset(inputs, labels), 8), (inputs, (labels + 1) % 3)
    optimizer = SGD(model.parameters(), 0.2)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)

    def loss(batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    if plain:
        loop(loader, loss, optimizer, 4, None, lambda: scheduler.step(loss(val).item()))
        assert optimizer.param_groups[0]["lr"] < 0.1
    else:
        last = {"TEST.BEST_METRIC": "loss", "TEST.BEST_MODE": "max"}
        fit(model, loader, val=val, scheduler=scheduler, epochs=4, overrides=last)
    return model


@script
def data_frame(plain):
    import pandas

    model, (inputs, labels) = mlp(), points(20)
    optimizer = SGD(model.parameters(), 0.1)
    if plain:
        loop([(inputs, labels)], lambda b: F.cross_entropy(model(b[0]), b[1]), optimizer)
    else:
        frame = pandas.DataFrame(inputs.double().numpy(), columns=list("abcd"))
        names = pandas.Series([["ant", "bee", "cat"][label] for label in labels])
        fit(model, (frame, names), optimizer=optimizer, batch_size=20, **FLAT)
    return model


@script
def pairs(plain):
    """Two inputs, one logit, and integer labels."""
    model, left, right = nn.Bilinear(4, 4, 1), torch.randn(20, 4), torch.randn(20, 4)
    labels, loss = ((left * right).sum(1) > 0).long(), nn.BCEWithLogitsLoss()
    optimizer = SGD(model.parameters(), 0.1)
    if plain:
        loop([None], lambda _: loss(model(left, right)[:, 0], labels.float()), optimizer)
    else:
        fit(model, ((left, right), labels), loss=loss, optimizer=optimizer, batch_size=20, **FLAT)
    return model


@script
def tagging(plain):
    """Rows differ in how many of their tokens have a label."""
    model = nn.Sequential(nn.Conv1d(2, 3, 1))
    labels = torch.randint(3, (14, 5)).where(torch.arange(5) <= torch.arange(14)[:, None] % 5, -100)
    loader = DataLoader(TensorDataset(torch.randn(14, 2, 5), labels), 6)
    optimizer = SGD(model.parameters(), 0.1)
    if plain:
        loop(loader, lambda b: F.cross_entropy(model(b[0]), b[1]), optimizer)
    else:
        fit(model, loader, optimizer=optimizer, **FLAT)
    return model


@script
def transformers_classifier(plain):
    """A tokenized dataset as `map` leaves it: lists of different lengths, beside their texts."""
    import datasets
    import transformers

    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    exact = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(num_attention_heads=2, **sizes, **exact)
    model = transformers.BertForSequenceClassification(config)
    tokens = [torch.randint(1, 9, (2 + row % 4,)).tolist() for row in range(10)]
    masks, labels = [[1] * len(row) for row in tokens], [row % 2 for row in range(10)]
    optimizer = SGD(model.parameters(), 0.5)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 2, 6)

    def loss(rows):
        ids = nn.utils.rnn.pad_sequence([torch.tensor(tokens[row]) for row in rows], True)
        return model(ids, attention_mask=ids > 0, labels=torch.tensor(labels)[rows]).loss

    if plain:
        loop(torch.arange(10).split(4), loss, optimizer, 2, scheduler.step)
    else:
        columns = {
            "text": ["a"] * 10,
            "label": labels,
            "input_ids": tokens,
            "attention_mask": masks,
        }
        loader = DataLoader(datasets.Dataset.from_dict(columns), 4)
        fit(model, loader, optimizer=optimizer, scheduler=scheduler, epochs=2)
    return model


def lightning_autoencoder():
    from lightning.pytorch import LightningModule

    class Autoencoder(LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp(4, 4)

        def training_step(self, batch, batch_idx):
            loss = F.mse_loss(self.net(batch[0]), batch[0]) * (1 + batch_idx + self.current_epoch)
            self.log("train_loss", loss)
            return {"loss": loss}

        def validation_step(self, batch, batch_idx):
            self.log_dict({"val_loss": F.mse_loss(self.net(batch[0]), batch[0])}, prog_bar=True)

        def configure_optimizers(self):
            optimizer = SGD(self.parameters(), 0.05, momentum=0.9)
            return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.5)]

    return Autoencoder()


@script
def lightning_module(plain):
    model, loader = lightning_autoencoder(), DataLoader(TensorDataset(*points()), 8)
    if plain:
        (optimizer,), (scheduler,) = model.configure_optimizers()
        factors = iter([1, 2, 3, 2, 3, 4])

        def loss(batch):
            return F.mse_loss(model.net(batch[0]), batch[0]) * next(factors)

        loop(loader, loss, optimizer, 2, None, scheduler.step)
    else:
        fit(model, loader, val=loader, epochs=2)
    return model


@script
def annealing_task(plain):
    class Annealed(Task):
        def __init__(self):
            super().__init__()
            self.model = mlp()

        def loss(self, batch):
            return annealed(self.model, batch, self.epoch, self.step / self.timeline.max_iter)

    def annealed(model, batch, epoch, progress):
        return F.cross_entropy(model(batch[0]) / (1 + epoch), batch[1], label_smoothing=progress)

    task, loader = Annealed(), DataLoader(TensorDataset(*points()), 8)
    if plain:
        steps = iter(range(6))

        def loss(batch):
            step = next(steps)
            return annealed(task.model, batch, step // 3, step / 6)

        loop(loader, loss, SGD(task.parameters(), 0.1))
    else:
        fit(task, loader, optimizer=SGD, lr=0.1, **FLAT)
    return task


def compare(each):
    weights = []
    for plain in True, False:
        torch.manual_seed(0)
        weights.append(each(plain).state_dict())
    torch.testing.assert_close(*weights, msg=lambda text: f"{each.__name__}: {text}")


def compare_all():
    for each in SCRIPTS:
        compare(each)
    summed = nn.CrossEntropyLoss(reduction="sum")
    with pytest.raises(UserError, match="A batch of 1 is too small"):
        fit(mlp(), DataLoader(TensorDataset(*points(17)), 8), loss=summed)
    print(f"{len(SCRIPTS)} scripts agree", file=sys.stderr)


if __name__ == "__main__":
    launch(compare_all, 2, start_method="fork")
