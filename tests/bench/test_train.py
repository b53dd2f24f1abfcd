"""The training experiments run end to end, offline, on made-up data."""

import json
import struct
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pytest
import torch

pytest.importorskip("matplotlib")
pytest.importorskip("pytorch_optimizer")
pytest.importorskip("torchvision")
pytest.importorskip("tqdm")

from adacn_cuda import AdaCN
from bench import authors, models
from bench.train import data, functions, secants, tasks, tuning
from bench.train.__main__ import main
from bench.train.loop import Run, Trainer
from bench.train.store import Store

pytestmark = pytest.mark.integration
CPU = torch.device("cpu")
IMAGES = tasks.Task("lenet", "mnist", "lenet", 3, {"width": 2}, batch=22)
TEXT = tasks.Task("lstm1", "ptb", "lstm", 3, {"width": 8}, batch=4, clip=0.25)
CUBIC = replace(IMAGES, name="cubic-lenet", epochs=1, channels_last=False)

# Stands in for the authors' file, with the same calling convention.
AUTHORS = """
import torch

class AdaCubic(torch.optim.SGD):
    def __init__(self, params, eta1, eta2, alpha1, alpha2):
        super().__init__(params, lr=0.1)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    root = tmp_path_factory.mktemp("data")
    generator = torch.Generator().manual_seed(0)
    raw = root / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for part, count in (("train", 48), ("t10k", 20)):
        pixels = torch.randint(256, (count * 28 * 28,), generator=generator).tolist()
        header = struct.pack(">4I", 0x803, count, 28, 28)
        (raw / f"{part}-images-idx3-ubyte").write_bytes(header + bytes(pixels))
        labels = bytes(i % 10 for i in range(count))
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, count) + labels)
    (root / "ptb").mkdir()
    for part in ("train", "valid", "test"):
        (root / "ptb" / f"ptb.{part}.txt").write_text("the <unk> sat on the mat\n" * 45)
    return root


@pytest.fixture(autouse=True)
def tiny_preset(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    preset = {task.name: task for task in (IMAGES, replace(TEXT, epochs=1), CUBIC)}
    monkeypatch.setitem(tasks.PRESETS, "small", preset)
    monkeypatch.setattr(tuning, "MAX_TRIALS", 2)
    monkeypatch.setattr(functions, "STEPS", 3)
    monkeypatch.setattr("bench.train.loop.PROBE_EVERY", 1)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("paper", "| lenet | accuracy, % | 0.2 | 3 | 98.9 |"),
        ("compare --tasks lstm1", "| apollo |"),
        ("sweep --tasks lstm1", "| tensor |"),
        ("noise", "| adacn:secant=same-batch,eps="),
        ("precision", "| lstm1 | perplexity |"),
        ("adacubic", "| adacubic, autocast |"),
        ("functions", "| AdaCubic, defaults |"),
    ],
)
def test_experiment_prints_its_table(
    command: str, expected: str, folder: Path, tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    theirs = tmp_path / "AdaCubic.py"
    theirs.write_text(AUTHORS)
    paths = [f"--data={folder}", f"--out={tmp_path}", f"--authors={theirs}"]
    main([*command.split(), "--preset=small", "--seeds=1", "--device=cpu", *paths])
    assert expected in capsys.readouterr().out


@pytest.mark.parametrize(
    "command",
    ["adacubic", "paper --tasks typo", "compare --optimizers adacubic", "sweep --seeds 0"],
)
def test_bad_command_is_refused(command: str) -> None:
    with pytest.raises(SystemExit):
        main(command.split())


@pytest.mark.parametrize(
    ("recipe", "lr"),
    [("adacn-paper", 1.0), ("adacn:secant=lagged,eps=1e-12", 1.0), ("adacubic", None)],
)
def test_interrupted_run_resumes_exactly(
    recipe: str, lr: float | None, folder: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    run = Run(TEXT, recipe, lr)
    whole = Store(tmp_path / "whole", folder, CPU).result(run)

    starts = []
    train_epoch = Trainer._train_epoch

    def interrupt_second_epoch(trainer: Trainer, bar: object) -> bool:
        starts.append(trainer.step // trainer.steps_per_epoch)
        if len(starts) == 2:
            raise KeyboardInterrupt
        return train_epoch(trainer, bar)

    monkeypatch.setattr(Trainer, "_train_epoch", interrupt_second_epoch)
    store = Store(tmp_path / "resumed", folder, CPU)
    with pytest.raises(KeyboardInterrupt):
        store.result(run)
    resumed = store.result(run)

    assert [point.test for point in resumed.curve] == [point.test for point in whole.curve]
    assert store.result(run) == resumed
    assert starts == [0, 1, 1, 2]
    (only_file,) = store.folder.iterdir()
    assert json.loads(only_file.read_text())["recipe"] == recipe


@pytest.mark.parametrize("kind", secants.KINDS)
def test_secant_changes_the_curvature_as_its_equation_says(kind: str) -> None:
    torch.manual_seed(0)
    x = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    h = 1 + 4 * torch.rand_like(x)
    adacn = AdaCN([x], eps=1e-6, weight_decay=0.5)
    secant, state = secants.Secant(adacn, kind), adacn.state[x]
    s = u = g_prev = torch.zeros_like(x)
    for _ in range(6):
        noise = torch.randn_like(x)
        start, b, m = x.detach().clone(), state["curvature"].clone(), state["exp_avg"].clone()
        secant.step(lambda noise=noise: setattr(x, "grad", h * x.detach() + noise))
        g = (h + 0.5) * start + noise
        along, change = {
            "lagged": (u, g - g_prev),
            "momentum": (s, state["exp_avg"] - m),
            "same-batch": (s, (h + 0.5) * s),
        }[kind]
        gap = (along * (change - b * s)).sum(1, keepdim=True)
        expected = b + gap / (s.pow(4).sum(1, keepdim=True) + 1e-6) * s**2
        torch.testing.assert_close(state["curvature"], expected)
        u, s, g_prev = s, x.detach() - start, g
    assert state["curvature"].abs().max() > 0.1


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize(("lr", "end"), [(0.25, 0.5), (2.0, 1.0)])
def test_only_an_uphill_step_of_the_authors_is_undone(lr: float, end: float) -> None:
    class Trying(torch.optim.SGD):
        def step(self, closure):
            super().step(closure)
            closure(backward=False)

    x = torch.ones(1, requires_grad=True)
    authors.step_downhill(Trying([x], lr), lambda: x.square().sum())
    assert x.item() == end


def test_lr_range_is_interpolated_and_marks_an_open_end() -> None:
    def width(*scores: float | None) -> str:
        return tuning.Search(IMAGES, {2.0**i: score for i, score in enumerate(scores)}).width()

    assert width(88, 90, 89.5, 88.5) == "4.0x"
    assert width(90, 89.5, None) == "≥ 2.0x"
    assert width(88, 89, 88.5, 90, 88) == "5.7x"  # a dip inside the range is seed noise


def test_missing_text_is_downloaded(
    folder: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(data, "PTB_URL", (folder / "ptb").as_uri())
    fetched, local = (data.load(TEXT, root, CPU) for root in (tmp_path, folder))
    assert torch.equal(fetched.test[0], local.test[0])


def test_augmentation_keeps_channels_apart() -> None:
    images = torch.arange(1.0, 4.0).view(1, 3, 1, 1).expand(4, 3, 16, 16)
    shifted = data._crop_and_flip(images)
    assert torch.equal(shifted[..., 2:-2, 2:-2], images[..., 2:-2, 2:-2])


@pytest.mark.parametrize("name", ["vgg11", "resnet20", "resnet34", "densenet121"])
def test_image_model_runs(name: str) -> None:
    assert getattr(models, name)(100, width=2)(torch.randn(2, 3, 32, 32)).shape == (2, 100)


@pytest.mark.parametrize("name", ["lstm", "transformer"])
def test_language_model_cannot_see_the_future(name: str) -> None:
    model = getattr(models, name)(10, width=8, dropout=0.0)
    first, second = model(torch.tensor([[1, 2, 3], [1, 2, 4]]))
    torch.testing.assert_close(first[:2], second[:2])
    assert not torch.allclose(first[2], second[2])
