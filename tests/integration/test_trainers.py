"""Training loops that are given a jitted model take the steps that they take with the original."""

import copy
import itertools
import pickle

import pytest
import torch
from libraries import WORDS, same_as_eager, tiny_llama
from torch import nn

import sferic

accelerate = pytest.importorskip("accelerate")


def trainer_for(model, folder, **settings):
    import transformers

    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(2, len(WORDS), (8, 6), generator=generator)
    data = [{"input_ids": row, "labels": row, "unused": 0} for row in rows]
    settings |= {
        "max_steps": 4,
        "save_steps": 2,
        "eval_steps": 2,
        "logging_steps": 1,
        "eval_strategy": "steps",
    }
    settings |= {"per_device_train_batch_size": 2, "learning_rate": 0.1, "optim": "sgd"}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **settings)
    return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)


def losses_of(trainer):
    losses = [row[key] for row in trainer.state.log_history for key in ("loss", "eval_loss") if key in row]
    assert len(losses) == 6
    return losses


def test_trainer_evaluates_saves_and_resumes(tmp_path):
    folders = (tmp_path / str(number) for number in itertools.count())

    def job(model):
        first = trainer_for(model, folder := next(folders))
        first.train()
        resumed = trainer_for(model, next(folders))
        resumed.train(resume_from_checkpoint=str(folder / "checkpoint-2"))
        saved = type(tiny_llama()).from_pretrained(folder / "checkpoint-4")
        assert saved.config.architectures == ["LlamaForCausalLM"]
        torch.testing.assert_close(saved.state_dict(), model.state_dict())
        return losses_of(first), losses_of(resumed), model.state_dict()

    same_as_eager(job, tiny_llama())


def test_trainer_with_the_back_end_of_torch_compile(tmp_path):
    traces = []

    def note(trace):
        traces.append(trace)
        return trace

    eager, losses = tiny_llama(), []
    compiled = copy.deepcopy(eager)
    compiled.compile(backend="sferic", options={"strict": True, "transforms": [note], "executors": ["torch"]})
    for name, model in {"eager": eager, "compiled": compiled}.items():
        trainer = trainer_for(model, tmp_path / name)
        trainer.train()
        losses.append(losses_of(trainer))
    torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-4)
    assert traces


def test_accelerate_in_bfloat16():
    def job(model):
        accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
        prepared, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        results = []
        for rows in (4, 5, 6, 50):
            results.append(prepared(torch.randn(rows, 8)))
            accelerator.backward(results[-1].square().mean())
            optimizer.step()
            optimizer.zero_grad()
        plain, x = accelerator.unwrap_model(prepared, keep_fp32_wrapper=False), torch.randn(4, 8)
        return results, plain(x), pickle.loads(pickle.dumps(plain))(x)

    jitted = same_as_eager(job, nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 2)))
    assert sferic.stats(jitted).compiles == 3


def test_lightning_logs_and_saves(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Regression(lightning.LightningModule):
        def __init__(self, width=8):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Dropout(), nn.Linear(width, 1))

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch, number):
            self.log("loss", loss := self.net(batch).square().mean(), on_epoch=True)
            return loss

        def validation_step(self, batch):
            self.log("error", self(batch).abs().mean())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def job(model):
        data = torch.utils.data.DataLoader(torch.randn(12, 4), batch_size=4)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", default_root_dir=tmp_path, **quiet)
        trainer.fit(model, data, data)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return dict(trainer.callback_metrics), Regression.load_from_checkpoint(
            tmp_path / "last.ckpt"
        ).state_dict()

    jitted = same_as_eager(job, Regression(), executor="c")
    assert sferic.stats(jitted).hits >= 10
