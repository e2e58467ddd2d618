"""The device layer, and the faults that a GPU would show, as far as a CPU can show them."""

import json
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from torch import nn

from toolkit.config import load_config
from toolkit.engine import DefaultTrainer, HookBase
from toolkit.modeling import MODEL_REGISTRY
from toolkit.utils import UserError, comm, device, seeding, torch_compat

ROOT = Path(__file__).parents[2]
CUDA = torch.device("cuda")


@pytest.fixture
def mac(monkeypatch):
    """torch as it is on a machine with MPS, whose generator is a CPU's here."""
    generator = torch.Generator()
    backend = types.SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 1,
        manual_seed=generator.manual_seed,
        get_rng_state=generator.get_state,
        set_rng_state=generator.set_state,
    )
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    monkeypatch.setattr(torch, "mps", backend)
    monkeypatch.setattr(torch, "get_device_module", lambda _: backend)
    monkeypatch.setattr(device, "_selected_types", set())
    return generator


def test_auto_picks_mps_unless_the_run_needs_the_cpu(mac, monkeypatch):
    assert device.select("auto") == torch.device("mps", 0)
    assert device.select("auto", began_on="CPU (DEFAULT)").type == "cpu"
    monkeypatch.setattr(comm, "get_world_size", lambda: 2)
    assert device.select("auto").type == "cpu"


def test_the_generator_of_any_accelerator_is_seeded_and_saved(mac):
    device.select("mps")
    seeding.seed_all(5)
    assert mac.initial_seed() == 5
    state, first = seeding.get_rng_state(), torch.rand(3, generator=mac)
    seeding.set_rng_state(state)
    assert torch.equal(torch.rand(3, generator=mac), first)


@pytest.mark.parametrize("asked", ["tf32", "ieee"])
@pytest.mark.parametrize("configured", [True, False])
def test_tf32_follows_the_config_after_a_plugin_set_fp32_precision(caplog, asked, configured):
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    with device.without_tf32(CUDA):  # so that this test leaves the switches as they were
        matmul.fp32_precision = cudnn.conv.fp32_precision = asked
        with device.kernel_settings(CUDA, deterministic=False, benchmark=False, tf32=configured):
            assert matmul.allow_tf32 == cudnn.allow_tf32 == configured
            assert matmul.fp32_precision == ("tf32" if configured else "ieee")
        assert matmul.fp32_precision == cudnn.conv.fp32_precision == asked
    assert ("CUDA.TF32" in caplog.text) == ((asked == "tf32") != configured)


@pytest.mark.parametrize(
    ("variables", "visible", "expected"),
    [
        ({"GPUS_PER_TASK": "1"}, 1, 0),
        ({"TRES_PER_TASK": "cpu=4,gres/gpu=1"}, 1, 0),
        ({"TRES_PER_TASK": "gres/gpu:a100:2"}, 2, 1),
        ({"TRES_BIND": "gres/gpu:single:1"}, 1, 0),
        ({"NTASKS_PER_GPU": "1"}, 1, 0),
        ({"TRES_PER_TASK": "cpu=4"}, 4, 3),
        ({"TRES_PER_TASK": "cpu=4"}, 1, None),
        ({"TRES_PER_TASK": "gres/gpu=1", "LOCALID": "0"}, 1, None),  # one task, with --num-gpus 4
    ],
)
def test_local_rank_3_takes_the_gpu_that_slurm_gave_it(monkeypatch, variables, visible, expected):
    for name, value in ({"LOCALID": "3"} | variables).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setattr(comm, "get_local_rank", lambda: 3)
    monkeypatch.setattr(device, "_selected_types", set())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    if expected is None:
        with pytest.raises(UserError, match="needs GPU 3"):
            device.select("cuda")
    else:
        assert device.select("cuda").index == expected


@pytest.mark.parametrize("wanted", [True, False])
def test_a_run_is_deterministic_by_default_and_names_a_kernel_that_is_not(train, wanted):
    seen = set()

    class Unpool(HookBase):
        def after_step(self):
            seen.add(torch.are_deterministic_algorithms_enabled())
            torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))

    class Trainer(DefaultTrainer):
        def build_hooks(self):
            return [Unpool()]

    folder = train("run", *([] if wanted else ["DETERMINISTIC", False]), trainer=Trainer)
    log = (folder / "log.txt").read_text()
    assert seen == {wanted} and not torch.are_deterministic_algorithms_enabled()
    assert ("put_ has no deterministic form" in log) == wanted


def test_attention_gets_the_mode_in_which_it_is_deterministic(monkeypatch):
    """The CPU's operator stands in for CUDA's, whose kernels read the mode when they are called."""
    name, modes = "_scaled_dot_product_flash_attention_for_cpu_backward", []
    monkeypatch.setattr(device, "_ATTENTION_GRADIENTS", [name])
    set_mode = torch.set_deterministic_debug_mode
    monkeypatch.setattr(
        torch, "set_deterministic_debug_mode", lambda mode: (modes.append(mode), set_mode(mode))
    )

    def gradient():
        inputs = torch.linspace(0, 1, 64).view(1, 2, 4, 8).requires_grad_()
        torch.nn.functional.scaled_dot_product_attention(inputs, inputs, inputs).sum().backward()
        return inputs.grad

    expected = gradient()
    device._make_attention_deterministic.cache_clear()
    with device.kernel_settings(CUDA, deterministic=True, benchmark=True, tf32=False):
        assert torch.equal(gradient(), expected)
        assert not (torch.backends.cuda.cudnn_sdp_enabled() or torch.backends.cudnn.benchmark)
    device._make_attention_deterministic.cache_clear()
    assert modes == [1, 2, 1, 0] and torch.backends.cuda.cudnn_sdp_enabled()


def test_the_norm_of_a_sparse_gradient_adds_its_repeated_rows():
    table = torch.nn.Embedding(4, 1, sparse=True)
    table(torch.tensor([0, 0, 0, 2, 2, 2, 2])).sum().backward()
    assert torch_compat.foreach_norm([table.weight.grad])[0].item() == 5


OVERLAP = """
import json, torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from toolkit.engine import HOOK_REGISTRY, HookBase
from toolkit.modeling import MODEL_REGISTRY

@MODEL_REGISTRY.register()
def deep():  # 34 MB of weights, so more than one bucket
    layers = [torch.nn.Linear(1024, 1024) for _ in range(8)]
    return torch.nn.Sequential(torch.nn.Linear(6, 1024), *layers, torch.nn.Linear(1024, 3))

@HOOK_REGISTRY.register()
class Overlap(HookBase):
    def before_train(self):
        for parameter in self.trainer.model.parameters():
            parameter.register_hook(self.count)
        self.trainer.optimization.runners[0].forward.register_comm_hook(None, self.send)

    def before_step(self):
        self.ready, self.at_send = 0, []

    def count(self, gradient):
        self.ready += 1

    def send(self, state, bucket):
        self.at_send.append(self.ready)
        return allreduce_hook(state, bucket)

    def after_train(self):
        (self.trainer.output_dir / "sends.json").write_text(json.dumps(self.at_send))
"""


def test_parameter_groups_do_not_delay_the_first_bucket(job, tmp_path):
    (tmp_path / "overlap.py").write_text(OVERLAP)
    opts = ["PLUGINS", tmp_path / "overlap.py", "MODEL", "deep", "HOOKS", "Overlap"]
    job("run", *opts, "SOLVER.DECAY_NORMS_AND_BIASES", False, "SOLVER.MAX_ITER", 2, procs=2).wait()
    first, *_, last = json.loads((tmp_path / "run/sends.json").read_text())
    assert first <= 6 and last == 20


@pytest.mark.parametrize("recipe", ["diffusion/smoke", "template/smoke"])
def test_compile_reaches_a_method_and_a_bare_sequential(recipe, tmp_path, monkeypatch):
    """Diffusion calls `model.loss()`, and the template's model is an nn.Sequential."""
    graphs, compile_ = [], torch.compile

    def backend(graph, inputs):
        graphs.append(str(graph.graph))
        return graph.forward

    monkeypatch.setattr(
        torch, "compile", lambda function, mode: compile_(function, backend=backend)
    )
    opts = ["OUTPUT_DIR", tmp_path, "MODEL.COMPILE", True, "SOLVER.MAX_ITER", 2]
    opts += ["DATASETS.TEST", "[]", *(["DEMO.PERIOD", 0] if "diffusion" in recipe else [])]
    DefaultTrainer(load_config(recipe, opts)).train()
    assert len(graphs) == 1 and graphs[0].count("linear") >= 2


@pytest.mark.parametrize("layers", [2, 5])
def test_repeated_blocks_are_compiled_once(layers, toy_cfg, monkeypatch):
    graphs, compile_ = [], torch.compile

    def backend(graph, inputs):
        graphs.append(str(graph.graph))
        return graph.forward

    @MODEL_REGISTRY.register(name=f"stack{layers}")
    def stack():
        blocks = [nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(layers)]
        return nn.Sequential(nn.Linear(6, 8), *blocks, nn.Linear(8, 3))

    def weights(compiled):
        opts = ["MODEL", f"stack{layers}", "MODEL.COMPILE", compiled, "DATASETS.TEST", "[]"]
        trainer = DefaultTrainer(toy_cfg(str(compiled), *opts, "SOLVER.MAX_ITER", 2))
        trainer.train()
        return trainer.model.state_dict()

    monkeypatch.setattr(torch, "compile", lambda code, mode: compile_(code, backend=backend))
    torch.testing.assert_close(weights(True), weights(False), rtol=0, atol=0)
    # Two blocks are too few, so that model is compiled whole.
    sizes = [graph.count("target=torch._C._nn.linear") for graph in graphs]
    assert sizes == ([4] if layers == 2 else [1, 1, 1])


def test_outputs_outlive_the_next_replay_of_a_graph(toy_cfg, monkeypatch):
    """Like a CUDA graph, this compiled function writes every result to the same memory."""

    def compile_(function, mode):
        memory = torch.empty(2, 3)
        return lambda *args: memory.copy_(function(*args))

    monkeypatch.setattr(torch, "compile", compile_)
    monkeypatch.setattr(device, "replays_graphs", lambda *_: True)
    monkeypatch.setattr(torch.compiler, "is_compiling", iter([False, *[True] * 99]).__next__)
    model = DefaultTrainer(toy_cfg("run", "MODEL.COMPILE", True)).model.eval()
    with torch.no_grad():
        first = model(torch.ones(2, 6))
        kept = first.clone()
        monkeypatch.setattr(torch.compiler, "is_compiling", iter([False, *[True] * 99]).__next__)
        second = model(torch.zeros(2, 6))
    assert torch.equal(first, kept) and not torch.equal(first, second)


@pytest.mark.skipif(bool(device.accelerator()), reason="this machine has a GPU")
def test_gpu_check_fails_without_a_gpu():
    command = [sys.executable, "-m", "dev.gpu_check"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1 and "sees no GPU" in result.stderr


def test_gpu_check_keeps_the_results_of_a_part_that_is_cut_short(tmp_path):
    (tmp_path / "test_cut.py").write_text(
        "import os\n"
        "def test_good(): pass\n"
        "def test_bad(): assert 1 == 2\n"
        "def test_cut(): os._exit(9)\n"
    )
    script = (
        "import pathlib, pytest, sys\n"
        "from dev.gpu_check.report import Report\n"
        "report = Report(pathlib.Path(sys.argv[1], 'report.json'))\n"
        "with report.recording('core', 'a GPU'):\n"
        "    pytest.main([sys.argv[1]], plugins=[report])\n"
    )
    (tmp_path / "report.json").write_text('{"earlier": {}}')
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert (
        subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT, env=env).returncode == 9
    )
    report = json.loads((tmp_path / "report.json").read_text())
    assert list(report) == ["earlier", "core"] and not report["core"]["finished"]
    rows = [(row["name"], row["result"], row["detail"]) for row in report["core"]["outcomes"]]
    assert rows == [("test_good", "passed", ""), ("test_bad", "FAILED", "assert 1 == 2")]
