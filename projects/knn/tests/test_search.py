"""The bank, the losses and the tuning, against worked values and scikit-learn."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors
from torch.overrides import TorchFunctionMode

from dev.benchmarks import knn_search
from toolkit.config import build_component
from toolkit.modeling import LOSS_REGISTRY
from toolkit.utils import UserError
from toolkit_knn import FeatureBank, KnnFocal, KnnRegularized, search
from toolkit_knn.config import MIXES, TEMPERATURES
from toolkit_knn.tuning import candidate_ks, tune

POINTS = torch.tensor([[2.0, 0], [3, 1], [0, 2], [1, 3], [-1, -1]])
QUERY = torch.tensor([[2, 1.5]])
LOGITS = torch.tensor([[0.5, 1, -1]])


def example_bank(**options):
    bank = FeatureBank(3, **options)
    bank.fill(POINTS, torch.tensor([0, 0, 1, 1, 2]))
    return bank


def blobs(count, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(4, (count,), generator=generator)
    return torch.randn(count, 8, generator=generator) + 2 * F.one_hot(labels, 8) + 3, labels


def approx(values):
    return pytest.approx(values, abs=1e-5)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(search, "QUERY_CHUNK", 16)
    monkeypatch.setattr(search, "ENTRY_CHUNK", 7)


def test_worked_votes():
    assert example_bank()(QUERY, 3, 1.0)[0].tolist() == approx([0.762778, 0.237222, 0])
    cosine = example_bank(similarity="cosine")
    assert cosine(QUERY, 3, 1.0)[0].tolist() == approx([0.709402, 0.290598, 0])


def test_worked_leave_one_out():
    left_in, left_out = (example_bank()(POINTS, 3, 1.0, own) for own in (None, torch.arange(5)))
    assert left_out[1].tolist() == approx([0.767918, 0.232082, 0])
    assert left_in[1].tolist() == approx([0.920015, 0.079985, 0])
    assert (left_out[4, 2].item(), left_in[4, 2].item()) == (0, approx(0.786986))


@pytest.mark.parametrize(
    ("loss", "label", "expected"),
    [
        (KnnRegularized(0.0), 0, 1.054957),
        (KnnRegularized(0.1), 0, 1.083524),
        (KnnFocal(2.0), 0, 0.059367),
        (KnnRegularized(0.1), 2, 28.104525),
        (KnnFocal(2.0), 2, 2.554957),
    ],
)
def test_worked_losses(loss, label, expected):
    support = example_bank()(QUERY, 3, 1.0)[:, label]
    assert loss(LOGITS, torch.tensor([label]), support).item() == approx(expected)


def test_losses_stay_finite_and_refuse_misuse():
    support, logits = torch.tensor([0, 1 + 1e-7]), LOGITS.repeat(2, 1).requires_grad_()
    for loss in KnnRegularized(), KnnFocal(0.5):
        (gradient,) = torch.autograd.grad(loss(logits, torch.tensor([0, 1]), support), logits)
        assert gradient.isfinite().all()
    with pytest.raises(UserError, match=r"TASK\.NAME knn"):
        KnnFocal()(LOGITS, torch.tensor([0]))
    with pytest.raises(UserError, match="alpha"):
        build_component(LOSS_REGISTRY, {"NAME": "knn_reg", "ARGS": {"alpha": -1}})


def test_no_gradient_flows_through_the_vote():
    assert not example_bank()(QUERY.clone().requires_grad_(), 3, 1.0).requires_grad


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("k", [1, 5, 30])
def test_votes_agree_with_scikit_learn(small_chunks, k, center):
    (train, labels), (queries, _) = blobs(200, 0), blobs(50, 1)
    bank = FeatureBank(4, center)
    bank.fill(train, labels)

    def unit(points):
        points = points.double().numpy() - center * train.double().numpy().mean(0)
        return points / np.linalg.norm(points, axis=1, keepdims=True)

    reference = KNeighborsClassifier(k, weights=lambda distance: np.exp(-(distance**2) / 0.3))
    expected = reference.fit(unit(train), labels).predict_proba(unit(queries))
    np.testing.assert_allclose(bank(queries, k, 0.3), expected, atol=1e-5)


def test_leave_one_out_agrees_with_scikit_learn(small_chunks):
    entries = F.normalize(blobs(99, 0)[0] - 3)
    expected = NearestNeighbors(n_neighbors=10).fit(entries).kneighbors(return_distance=False)
    ids = torch.arange(99).flip(0)
    assert search.search(entries[ids], entries, 10, ids)[1].tolist() == expected[ids].tolist()


def test_leave_one_out_goes_by_id_so_a_duplicate_still_votes():
    entries = torch.eye(2)[[0, 0, 1]]
    found = search.search(entries[:2], entries, 1, torch.arange(2))
    assert found[1].tolist() == [[1], [0]]


@pytest.mark.parametrize("k", [1, 6, 20])
def test_ties_go_to_the_lower_id(small_chunks, k):
    entries = torch.eye(2)[torch.arange(50) % 2]
    assert search.search(entries[:1], entries, k)[1][0].tolist() == list(range(0, 2 * k, 2))


def test_no_tensor_grows_with_the_bank():
    class Largest(TorchFunctionMode):
        values = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.values = max(self.values, result.numel() if torch.is_tensor(result) else 0)
            return result

    entries = F.normalize(torch.randn(100_000, 4, generator=torch.Generator().manual_seed(0)))
    with Largest() as largest:
        found = search.search(entries[-1100:], entries, 1)
    assert largest.values <= 1024 * 4096
    assert found[0].flatten().tolist() == approx([1] * 1100)


def test_search_keeps_full_precision_under_autocast():
    bank = example_bank()
    with torch.autocast("cpu", torch.bfloat16):
        assert bank(QUERY, 3, 1.0)[0].tolist() == approx([0.762778, 0.237222, 0])


@pytest.mark.parametrize("similarity", ["distance", "cosine"])
def test_extremes_give_probabilities(similarity):
    bank = example_bank(similarity=similarity)
    queries = torch.cat([QUERY, POINTS.mean(0, keepdim=True)])  # the mean has no direction
    for temperature in TEMPERATURES:
        assert bank(queries, 1000, temperature).sum(1).tolist() == approx([1, 1])
    assert bank(POINTS, 1000, 10.0, torch.arange(5))[4, 2] == 0


def test_candidate_ks():
    assert candidate_ks((), 70, 10) == [1, 2, 4, 7, 8, 10, 16, 32, 64, 70]
    assert candidate_ks((500, 3), 70, 10) == [3, 70]


def test_tuning_finds_the_best_setting(monkeypatch):
    monkeypatch.setattr("toolkit_knn.tuning._CHUNK_VALUES", 3000)
    bank, (queries, labels) = FeatureBank(4), blobs(100, 1)
    bank.fill(*blobs(40, 0))
    noise = torch.randn(100, 4, generator=torch.Generator().manual_seed(2))
    logits, grid = F.one_hot(labels) + noise, ([1, 4, 16], [0.01, 1.0], MIXES)
    expected = {}
    for k, temperature, mix in itertools.product(*grid):
        joint = mix * bank(queries, k, temperature) + (1 - mix) * logits.softmax(1)
        expected[k, temperature, mix] = (joint.argmax(1) == labels).sum().item() / 100
    tuned = tune(bank, queries, logits, labels, grid)
    assert {tuple(row[:3]): row[3] for row in tuned["table"].tolist()} == expected
    alone, joint = tuned["alone"], tuned["joint"]
    assert expected[joint] == max(expected.values()) > expected[alone]
    assert expected[alone] == max(value for s, value in expected.items() if s[2] == 1)


@pytest.mark.parametrize(("confidence", "mix"), [(20.0, 0.0), (-20.0, 1.0)])
def test_tuning_can_drop_either_part(confidence, mix):
    """The classifier is perfect, or else always wrong."""
    bank, (queries, labels) = FeatureBank(4), blobs(50, 1)
    bank.fill(*blobs(40, 0))
    logits = confidence * F.one_hot(labels)
    assert tune(bank, queries, logits, labels, ([16], [1.0], MIXES))["joint"][2] == mix


def test_benchmark(capsys):
    knn_search.main(["--entries", "1024", "--queries", "3", "--dimensions", "256"])
    assert "3 queries in 1,024 entries (1 MiB)" in capsys.readouterr().out
    with pytest.raises(UserError, match="fewer"):
        knn_search.main(["--entries", "1000000000"])
