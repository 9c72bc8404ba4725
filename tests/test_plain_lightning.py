"""The modules in a user's own script, with nothing but Lightning around them."""

import csv
import runpy
import shutil
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning import Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from sklearn.metrics import matthews_corrcoef
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import triptych
from tests.support import tiny
from tests.support.commands import ROOT, results
from tests.support.reading import content
from triptych import fit
from triptych.core import CoreConfig
from triptych.tasks.documents import DocumentData, DocumentModule, DocumentOptions, DocumentTaskConfig
from triptych.tasks.documents.model import DocumentClassifier
from triptych.tasks.images import ImageData, ImageModule, ImageTaskConfig
from triptych.tasks.joint import JointConfig, JointOptions
from triptych.tasks.language_model import LanguageModule

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUIET = {"enable_checkpointing": False, "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
TEXTS = ["bread and soup", "the rain storm"]


def trainer(**options):
    return Trainer(**QUIET | {"accelerator": "cpu", "max_epochs": 1} | options)


def weights(module):
    return {name: weight.clone() for name, weight in module.network.state_dict().items()}


@pytest.mark.parametrize("task", [*tiny.TASKS, "joint"])
def test_a_plain_trainer_logs_and_reaches_what_the_command_does(configs, tmp_path, task):
    expected = triptych.train(configs[task], {"trainer.max_epochs": 1}, tmp_path / "run")["metrics"]
    module, data = triptych.build(configs[task])
    own = trainer(logger=CSVLogger(tmp_path), log_every_n_steps=1, gradient_clip_val=1.0)
    own.fit(module, data)
    (validated,), (tested,) = own.validate(module, data, verbose=False), own.test(module, data, verbose=False)
    assert validated | tested == pytest.approx(expected, rel=1e-5)
    with open(f"{own.logger.log_dir}/metrics.csv") as file:  # noqa: PTH123
        losses = [row["train/loss"] for row in csv.DictReader(file) if row["train/loss"]]
    assert len(losses) == results(tmp_path / "run")["training"]["steps"]


def test_a_loader_and_an_optimiser_of_ones_own_take_the_obvious_step(configs):
    class Plain(DocumentModule):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.5)

    built, data = triptych.build(configs["documents"], {"model.core.dropout": 0, "model.label_smoothing": 0})
    module, tokens, labels = Plain(built.config, data), torch.randint(3, 200, (6, 5)), torch.arange(6) % 3
    loss = F.cross_entropy(built(tokens), labels)
    loss.backward()
    loader = DataLoader(TensorDataset(tokens, labels), batch_size=3)
    assert trainer().validate(module, loader, verbose=False) == [{"validation/loss": pytest.approx(loss.item())}]
    trainer(accumulate_grad_batches=2, limit_val_batches=0).fit(module, loader)
    assert_close(list(module.parameters()), [weight - 0.5 * weight.grad for weight in built.parameters()])


def test_predict_takes_the_data_module_raw_inputs_or_tensors(configs):
    module, data = triptych.build(configs["documents"])
    tokens = torch.randint(3, 200, (4, 5))
    assert_close(trainer().predict(module, DataLoader(tokens, batch_size=4)), [module.eval()(tokens)])
    assert trainer().predict(module, DataLoader(TEXTS, batch_size=2)) == [module.predictor()(TEXTS)]
    assert sum(map(len, trainer().predict(module, data))) == data.summary["splits"]["test"]


@pytest.mark.parametrize("task", [*tiny.TASKS, "joint"])
def test_a_checkpoint_loads_without_its_config_or_data(configs, trained, tmp_path, task):
    module, data = triptych.build(configs[task])
    own = trainer(max_steps=2, limit_val_batches=0)
    own.fit(module, data)
    own.save_checkpoint(tmp_path / "own.ckpt")
    assert_close(weights(type(module).load_from_checkpoint(tmp_path / "own.ckpt")), weights(module), rtol=0, atol=0)
    if task == "documents":
        restored = DocumentModule.load_from_checkpoint(trained(task) / "checkpoints" / "best.ckpt")
        assert restored.predictor()(TEXTS) == triptych.load(trained(task), "cpu")(TEXTS)


def test_each_pass_over_the_training_loader_is_another_epoch(configs):
    _, data = triptych.build(configs["documents"])
    loader = data.train_dataloader()
    passes = [list(loader), list(loader), list(data.train_dataloader())]
    assert len({str([batch["rows"] for batch in batches]) for batches in passes}) == 3
    assert len({batch["seed"] for batches in passes for batch in batches}) == 3 * len(loader)
    assert len({str(sorted(row for batch in batches for row in batch["rows"])) for batches in passes}) == 1


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_a_test_of_a_checkpoint_scores_its_weights_and_not_the_last_ones(configs, tmp_path, precision):
    module, data = triptych.build(configs["documents"])
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    own = trainer(max_epochs=3, precision=precision, callbacks=[saver], enable_checkpointing=True)
    own.fit(module, data)
    last = own.test(module, data, verbose=False)
    own.validate(module, data, verbose=False)
    first = own.test(module, data, ckpt_path=tmp_path / "epoch=0.ckpt", verbose=False)
    fresh = DocumentModule.load_from_checkpoint(tmp_path / "epoch=0.ckpt")
    assert first == trainer(precision=precision).test(fresh, data, verbose=False) != last


def test_lightnings_own_callbacks_stop_early_and_resume(configs, tmp_path):
    module, data = triptych.build(configs["documents"], {"model.optimizer.lr": 0})
    stopped = trainer(max_epochs=9, callbacks=[EarlyStopping("validation/loss", patience=2)])
    stopped.fit(module, data)
    assert stopped.current_epoch == 3

    module, data = triptych.build(configs["documents"])
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    trainer(max_epochs=3, callbacks=[saver], enable_checkpointing=True).fit(module, data)
    resumed, data = triptych.build(configs["documents"])
    trainer(max_epochs=3).fit(resumed, data, ckpt_path=tmp_path / "epoch=0.ckpt")
    assert_close(weights(resumed), weights(module), rtol=0, atol=0)


def test_a_head_that_a_subclass_adds_is_trained(configs):
    class WithHead(DocumentModule):
        def __init__(self, config, data):
            super().__init__(config, data)
            self.extra = nn.Linear(32, 1)

        def summed_loss(self, batch):
            return super().summed_loss(batch) + self.extra(self.network.features(batch["inputs"])).square().sum()

    built, data = triptych.build(configs["documents"], {"model.optimizer.weight_decay": 0})
    module = WithHead(built.config, data)
    before = module.extra.weight.clone()
    trainer().fit(module, data)
    assert (module.extra.weight != before).all()


class Contrary(DocumentClassifier):
    def features(self, tokens, noise=None):
        return -super().features(tokens, noise)


def test_a_subclassed_network_is_tested_saved_and_reloaded_as_itself(configs, tmp_path):
    built, data = triptych.build(configs["documents"], {"model.core.dropout": 0.0})
    module = DocumentModule(built.config, data, network=Contrary(built.config, data.description))
    own = trainer(max_epochs=8)
    own.fit(module, data)
    assert own.test(module, data, verbose=False)[0]["test/accuracy"] == 1
    module.predictor().save(tmp_path / "model")
    with pytest.raises(triptych.InputError, match="trust_code"):
        triptych.load(tmp_path / "model")
    assert [found["label"] for found in triptych.load(tmp_path / "model", trust_code=True)(TEXTS)] == [
        "food",
        "weather",
    ]
    own.save_checkpoint(tmp_path / "own.ckpt")
    with pytest.raises(triptych.InputError, match="Contrary"):
        DocumentModule.load_from_checkpoint(tmp_path / "own.ckpt")
    restored = DocumentModule.load_from_checkpoint(
        tmp_path / "own.ckpt", network=Contrary(built.config, data.description)
    )
    assert restored.predictor()(TEXTS) == module.predictor()(TEXTS)


def test_the_example_script_trains_and_saves_a_model(configs, tmp_path, monkeypatch, capsys):
    shutil.copy(configs["documents"], tmp_path / "documents.yaml")  # A local file comes before the preset.
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / "plain_lightning.py"))
    assert (
        str(triptych.load("runs/plain-model", "cpu")(["a small songbird with a red breast"])) in capsys.readouterr().out
    )


class Scaled(DocumentClassifier):
    def __init__(self, config, description, scale=1.0):
        super().__init__(config, description)
        self.scale = scale

    def forward(self, tokens):
        return self.scale * super().forward(tokens)


def test_a_network_put_in_after_a_fit_predicts_by_its_forward_and_is_saved_with_its_arguments(configs, tmp_path):
    module, data = triptych.build(configs["documents"])
    trainer(max_steps=1).fit(module, data)
    module.network = Scaled(module.config, data.description)
    trainer(max_steps=1).fit(module, data)
    module.network.scale = -5.0
    module.predictor().save(tmp_path)
    model = triptych.load(tmp_path, trust_code=True)
    encoded = model.encode(TEXTS)
    assert_close(model.logits(encoded), module.eval()(data.description.batch(encoded)))
    module.network.head.activation = nn.ReLU()
    with pytest.raises(triptych.InputError, match=r"would not rebuild the network's head\.activation"):
        module.predictor().save(tmp_path / "other")


def test_a_scheduler_takes_the_place_of_the_built_in_schedule(configs):
    class Still(DocumentModule):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0)]

    built, data = triptych.build(configs["documents"])
    before = weights(module := Still(built.config, data))
    trainer(max_steps=2).fit(module, data)
    assert_close(weights(module), before, atol=0, rtol=0)


def test_an_added_loss_counts_in_a_training_step_of_ones_own(configs):
    class Own(DocumentModule):
        def training_step(self, batch, batch_idx):
            triptych.add_loss("pull", 3 * self.extra)
            return self(batch["inputs"]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD([self.extra], lr=1)

    built, data = triptych.build(configs["documents"])
    module = Own(built.config, data)
    module.extra = nn.Parameter(torch.ones(()))
    (own := trainer(max_steps=1)).fit(module, data)
    assert (module.extra.item(), own.callback_metrics["train/pull"]) == (-2, 3)


def test_lightnings_seed_is_that_of_build_and_a_runs_is_not(configs, tmp_path, monkeypatch):
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    triptych.train(configs["documents"], {"trainer.max_steps": 1, "seed_everything": 4}, tmp_path)
    assert triptych.build(configs["documents"])[1].seed == 0
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # So that it is removed afterwards.
    seed_everything(5)
    assert [triptych.build(configs["documents"], given)[1].seed for given in ({}, {"seed_everything": 6})] == [5, 6]


def test_each_validation_loader_has_its_own_scores_and_a_loss_without_smoothing(configs):
    module, data = triptych.build(configs["documents"], {"model.label_smoothing": 0.5})
    trainer().fit(module, data)
    batch = next(iter(data.train_dataloader()))
    own = DataLoader(TensorDataset(batch["inputs"], batch["targets"]), batch_size=4)
    loaders = [data.val_dataloader(), data.test_dataloader(), own]
    alone = [trainer().validate(module, loader, verbose=False)[0]["validation/loss"] for loader in loaders]
    assert alone[2] == pytest.approx(F.cross_entropy(module.eval()(batch["inputs"]), batch["targets"]).item())
    together = trainer().validate(module, loaders, verbose=False)
    assert [found[f"validation/loss/dataloader_idx_{i}"] for i, found in enumerate(together)] == pytest.approx(alone)


def test_a_module_and_its_data_are_built_from_their_arguments(tmp_path):
    data = ImageData(path=tiny.write_images(tmp_path), batch_size=8)
    module = ImageModule(ImageTaskConfig(core=CoreConfig(width=32, heads=2, layers=1), patch_size=4), data)
    (own := trainer(max_epochs=8)).fit(module, data)
    assert own.test(module, data, verbose=False)[0]["test/accuracy"] == 1


def test_fit_needs_no_folder_and_reaches_what_a_run_does(configs, tmp_path, monkeypatch):
    module, data = triptych.build(configs["documents"])
    (empty := tmp_path / "empty").mkdir()
    monkeypatch.chdir(empty)
    fitted = fit(module, data, trainer(max_epochs=1, gradient_clip_val=1.0))
    assert not any(empty.iterdir())
    expected = triptych.train(configs["documents"], {"trainer.max_epochs": 1}, tmp_path / "run")["metrics"]
    assert fitted.callback_metrics["validation/loss"].item() == pytest.approx(expected["validation/loss"], rel=1e-5)
    monkeypatch.setattr(type(data), "default_epochs", 2)
    assert fit(module, data).current_epoch == 2 and not any(empty.iterdir())


def test_a_subclass_adds_and_replaces_metrics(configs):
    class Mine(DocumentModule):
        @staticmethod
        def build_metrics(description):
            return DocumentModule.build_metrics(description) | {
                "mcc": torchmetrics.MatthewsCorrCoef("multiclass", num_classes=3),
                "accuracy": torchmetrics.Accuracy("multiclass", num_classes=3, top_k=3),
            }

    built, data = triptych.build(configs["documents"], {"data.test_fraction": 0.3})
    (usual,), (own,) = (trainer().test(module, data, verbose=False) for module in (built, Mine(built.config, data)))
    texts, labels = zip(*content(data, "test"), strict=True)
    mcc = matthews_corrcoef(labels, [answer["label"] for answer in built.predictor()(texts)])
    assert usual["test/accuracy"] < 1
    assert own == pytest.approx(usual | {"test/accuracy": 1, "test/mcc": mcc}, abs=1e-6)


def test_a_subclasss_metric_that_the_task_cannot_feed_is_refused(configs):
    class Mine(LanguageModule):
        @staticmethod
        def build_metrics(description):
            return LanguageModule.build_metrics(description) | {"mean": torchmetrics.MeanMetric()}

    built, data = triptych.build(configs["language_model"])
    with pytest.raises(triptych.InputError, match="cannot compute 'mean'"):
        trainer(limit_test_batches=1).test(Mine(built.config, data), data, verbose=False)


def test_data_built_from_its_arguments_follows_lightnings_seed(configs, monkeypatch):
    built, data = triptych.build(configs["documents"], {"seed_everything": 7})
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")
    assert_close(weights(DocumentModule(built.config, DocumentData(data.options))), weights(built))
    assert DocumentData(data.options, seed=0).seed == 0


def test_overfitting_repeats_the_same_batches(configs):
    seen = []

    class Noting(DocumentModule):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            seen.append(batch["rows"])

    built, data = triptych.build(configs["documents"])
    trainer(overfit_batches=2, max_epochs=2).fit(Noting(built.config, data), data)
    assert len(seen) == 4
    assert seen[:2] == seen[2:]


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (CoreConfig, {"positions": "rope"}, "positions cannot be 'rope'.*'rotary'"),
        (CoreConfig, {"attention": {"kinds": ["encoder", "self"]}}, "kinds cannot be"),
        (ImageTaskConfig, {"optimizer": {"name": "sgd"}}, "name cannot be 'sgd'"),
        (ImageTaskConfig, {"optimizer": {"rate": 1}}, "no setting 'rate'"),
        (ImageTaskConfig, {"optimizer": "muon"}, "or a dict"),
        (ImageTaskConfig, {"frozen_layers": "some"}, "int or one of 'all' or None"),
        (DocumentTaskConfig, {"pooling": "maen"}, "pooling cannot be"),
        (DocumentOptions, {"tokens": "words"}, "tokens cannot be"),
        (JointConfig, {"images": {"stem": "conv"}}, "stem cannot be"),
        (JointOptions, {"tasks": ["image"]}, "tasks cannot be"),
    ],
)
def test_a_config_built_in_python_refuses_a_mistake(kind, settings, message):
    with pytest.raises(triptych.InputError, match=message):
        kind(**settings)


def test_a_dict_stands_for_a_nested_section():
    assert ImageTaskConfig(core={"width": 64}) == ImageTaskConfig(core=replace(ImageTaskConfig().core, width=64))
