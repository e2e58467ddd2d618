import numpy as np
import pytest
import torch
from pytest import approx

from toolkit.utils import UserError
from toolkit_diffusion.extractors import ClassToken, Inception, Pixels
from toolkit_diffusion.fid import (
    FidEvaluator,
    frechet_distance,
    kernel_distance,
    read_statistics,
    statistics_of,
)

X = torch.tensor([[0.0, 0], [1, 0], [0, 1], [1, 2]])
Y = torch.tensor([[1.0, 1], [3, 1], [1, 2], [2, 4]])
IMAGES = torch.randint(256, (6, 1, 8, 8), generator=torch.Generator().manual_seed(0)).byte()


def fid(first, second):
    return frechet_distance(statistics_of(first), statistics_of(second))


def test_distances_match_k_diffusion():
    assert [fid(X, Y), fid(X, X), fid(X, X + 1)] == approx([3.514823, 0, 2], rel=1e-5, abs=1e-9)
    assert [kernel_distance(X, Y), kernel_distance(X, X)] == approx([50.29167, -5.046875], 1e-5)


def test_kid_averages_over_chunks():
    both = kernel_distance(torch.cat([X, X]), torch.cat([Y, X]), chunk=4)
    assert both == approx((50.29167 - 5.046875) / 2, rel=1e-5)


def test_the_cache_follows_pixels_and_extractor(cache):
    calls = []

    def mean(images, size=2):
        evaluator = FidEvaluator(Pixels(size), torch.ones(1, 1, 8, 8), [], "")
        evaluator.extractor.register_forward_hook(lambda *_: calls.append(1))
        evaluator.real_batches = lambda: [(images / 127.5 - 1, None)]
        return evaluator.real_statistics().mu

    assert torch.equal(mean(IMAGES), mean(IMAGES)) and len(calls) == 1
    (file,) = cache.glob("fid/*.npz")
    file.write_bytes(file.read_bytes()[:100])
    assert mean(IMAGES).mean().item() == approx(IMAGES.float().mean().item() / 255)
    mean(IMAGES // 2)
    mean(IMAGES, size=4)
    assert len(calls) == 4


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"mean": np.zeros(2)}, "arrays mu and sigma"),
        ({"mu": np.array([print]), "sigma": np.eye(1)}, "arrays mu and sigma"),
        ({"mu": np.zeros(2), "sigma": np.eye(3)}, r"not \(2,\) and \(3, 3\)"),
        ({"mu": np.full(2, np.nan), "sigma": np.eye(2)}, "not finite"),
    ],
)
def test_bad_statistics_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(UserError, match=message):
        read_statistics(tmp_path / "bad.npz")


def test_statistics_may_have_any_byte_order(tmp_path):
    arrays = {"mu": np.arange(2), "sigma": np.eye(2), "features": np.ones((3, 2))}
    np.savez(tmp_path / "big.npz", **{name: each.astype(">f8") for name, each in arrays.items()})
    read = read_statistics(tmp_path / "big.npz")
    assert [each.tolist() for each in read] == [each.tolist() for each in arrays.values()]


def test_class_accuracy_matches_classes_by_name():
    class Judge(Pixels):
        classes = ("bright", "dark")

        def classify(self, images):
            return (images.flatten(1)[:, 0] < 128).long()

    evaluator = FidEvaluator(Judge(1), torch.ones(1, 1, 1, 1), ["dark", "bright"], "")
    evaluator.real_batches = lambda: [(2 * X[:, :1, None, None] - 1, None)]
    evaluator.reset()
    evaluator.process(
        {"label": torch.tensor([0, 1, 1, 1])}, torch.tensor([-1.0, 1, 1, -1]).view(4, 1, 1, 1)
    )
    results = evaluator.evaluate()
    assert (results["class_accuracy"], results["num_samples"]) == (0.75, 4)
    assert results["fid_pixels1"] == approx(0, abs=1e-9)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_inception_weights_run_no_code(tmp_path):
    pytest.importorskip("torch_fidelity")
    torch.save(Touch(tmp_path / "ran"), tmp_path / "weights.pth")
    with pytest.raises(UserError, match="not torch-fidelity's Inception file"):
        Inception(tmp_path / "weights.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_inception_equals_the_library_on_random_weights(tmp_path, monkeypatch):
    library = pytest.importorskip("torch_fidelity.feature_extractor_inceptionv3")
    with monkeypatch.context() as patch:
        patch.setattr(library, "load_state_dict_from_url", lambda *args, **kwargs: {})
        patch.setattr(library.FeatureExtractorInceptionV3, "load_state_dict", lambda *args: None)
        network = library.FeatureExtractorInceptionV3("reference", ["2048"], verbose=False)
    torch.save(network.state_dict(), tmp_path / "weights.pth")
    features = Inception(tmp_path / "weights.pth")(IMAGES[:2])
    assert features.shape == (2, 2048)
    assert torch.equal(features, network(IMAGES[:2].repeat(1, 3, 1, 1))[0])


@pytest.mark.slow
def test_dinov2_equals_the_librarys_pipeline(pretrained):
    transformers = pytest.importorskip("transformers")
    extractor = pretrained(lambda: ClassToken(size=56))
    image = torch.randint(256, (1, 3, 56, 56), generator=torch.Generator().manual_seed(0)).byte()
    processor = transformers.AutoImageProcessor.from_pretrained("facebook/dinov2-small")
    inputs = processor(image, do_resize=False, do_center_crop=False, return_tensors="pt")
    expected = extractor.network(**inputs).pooler_output
    torch.testing.assert_close(extractor(image), expected, atol=1e-3, rtol=1e-3)
    assert extractor.name == "dinov2-small_56px"
