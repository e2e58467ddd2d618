"""No file that a command writes holds a password or a token, and the commands still work."""

import base64
import functools
import http.server
import threading
import zipfile

import pytest

from toolkit.cli import main
from toolkit.utils.credentials import hide

SECRET = "s3cr3tValue"
PLUGIN = f"""
import torch
from toolkit.data import DATASET_REGISTRY

@DATASET_REGISTRY.register()
def guarded_points(token: str = "", size: int = 24):
    assert token in ("", "{SECRET}")
    inputs = torch.randn(size, 6, generator=torch.Generator().manual_seed(size))
    dataset = torch.utils.data.TensorDataset(inputs, torch.arange(size) % 3)
    dataset.classes = ["a", "b", "c"]
    return dataset
"""


class Guarded(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        login = "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()
        if SECRET in self.path or self.headers["Authorization"] == login:
            super().do_GET()
        else:
            self.send_error(403)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def host(train, tmp_path, monkeypatch):
    """The address of a server that has a run's checkpoints, for those who know the secret."""
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path / "out/cache"))
    monkeypatch.setenv("TOOLKIT_SECRETS", "{}")
    handler = functools.partial(Guarded, directory=train("served"))
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def leaks(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert len(files) > 5 and any(map(zipfile.is_zipfile, files))
    return [path for path in files if SECRET.encode() in bytes(path) + path.read_bytes()]


@pytest.mark.parametrize(
    "form", ["http://{}/model_final.pth?t={}", "http://me:{1}@{0}/model_final.pth"]
)
def test_a_run_stores_no_secret_and_goes_on_from_its_saved_config(
    host, toy_file, tmp_path, monkeypatch, capsys, form
):
    (plugin := tmp_path / f"guarded_{len(form)}.py").write_text(
        PLUGIN.replace("guarded_points", name := f"guarded_{len(form)}")
    )
    (recipe := tmp_path / "recipe.yaml").write_text(
        f"_BASE_: {toy_file}\nPLUGINS: [{plugin}]\nTENSORBOARD: {{ENABLED: true}}\n"
        f"DATASETS: {{TRAIN: {{NAME: {name}, ARGS: {{token: {SECRET}}}}}}}\n"
    )
    run, url = tmp_path / "out/run", form.format(host, SECRET)
    words = ["train", "--config-file", str(recipe), "MODEL.WEIGHTS", url, "OUTPUT_DIR", str(run)]
    monkeypatch.setattr("sys.orig_argv", [*words, "DATASETS.TRAIN.0.ARGS.token", SECRET])
    assert main(words) == 0
    assert main([*words, "--resume", "SOLVER.MAX_EPOCHS", "4"]) == 0
    assert main([*words, "--eval-only", "OUTPUT_DIR", str(tmp_path / "out/scored")]) == 0
    saved = ["train", "--config-file", str(run / "config.yaml")]
    assert main([*saved, "--resume", "SOLVER.MAX_EPOCHS", "5"]) == 0
    assert main([*saved, "OUTPUT_DIR", str(tmp_path / "out/from_the_cache")]) == 0
    missing = url.replace("final", "none")
    assert main([*words, "MODEL.WEIGHTS", missing, "OUTPUT_DIR", str(tmp_path / "out/failed")]) == 2
    assert not leaks(tmp_path / "out") and SECRET not in str(capsys.readouterr())

    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path / "empty"))
    assert main([*saved, "OUTPUT_DIR", str(tmp_path / "elsewhere")]) == 2
    assert "the whole address again" in capsys.readouterr().err


def test_a_sweep_hands_the_secret_to_its_trials(host, toy_file, tmp_path, command):
    url = f"http://{host}/model_final.pth?token={SECRET}"
    words = ["--config-file", toy_file, "SEED", "1,2", "MODEL.WEIGHTS", url]
    command("sweep", *words, "OUTPUT_DIR", tmp_path / "out/study").wait()
    assert len(list(tmp_path.glob("out/study/*/model_final.pth"))) == 2
    assert not leaks(tmp_path / "out")


@pytest.mark.parametrize(
    "text",
    [
        f"s3://bucket/a.pth?X-Amz-Signature={SECRET}&X-Amz-Expires=60",
        f"Cannot read https://{SECRET}@host/a.pth: no.",
        f"https://host/a.pth?{SECRET}#sha256=ab",
        f"pipe:curl -H 'Authorization: Bearer {SECRET}' https://host/a.tar",
        f"toolkit train MY.API_KEY {SECRET} SEED 1",
        f"ARGS: {{aws_secret_access_key: '{SECRET}'}}",
    ],
)
def test_each_form_of_a_secret_is_hidden_once(text):
    assert SECRET not in hide(text) and hide(hide(text)) == hide(text)
    assert hide(text) != hide(text.replace(SECRET, SECRET + "2"))


@pytest.mark.parametrize(
    "text",
    [
        "https://host/a.pth?download=true&dl=1#sha256=0123456789abcdef",
        "eos_token: <|endoftext|>, and the token embeddings",
        "/data/me@lab/key=something/a.png",
    ],
)
def test_other_texts_stay_as_they_are(text):
    assert hide(text) == text
