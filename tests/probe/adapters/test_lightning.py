"""Lightning scripts that ask for GPUs, rehearsed with the real Lightning."""

import pytest

from tests.support.models import write_model
from tests.support.rehearsal import rehearse

pytestmark = pytest.mark.releases

START = """
import lightning, torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("model")
model = AutoModelForCausalLM.from_pretrained("model")
texts = [f"Line {n} of a long story.{tokenizer.eos_token}" for n in range(100, 400)]
rows = [tokenizer(text, return_tensors="pt")["input_ids"][0] for text in texts]
loader = torch.utils.data.DataLoader([{"input_ids": ids, "labels": ids} for ids in rows], batch_size=4)
"""
TRAINER = """
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model

    def training_step(self, batch, index):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

trainer = lightning.Trainer(
    accelerator="gpu", devices=4, num_nodes=2, precision="bf16-mixed", strategy="fsdp", max_epochs=1
)
trainer.fit(Module(), loader)
"""
FABRIC = """
fabric = lightning.Fabric(accelerator="cuda", devices=[3], precision="16-mixed")
fabric.launch()
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
for batch in fabric.setup_dataloaders(loader):
    fabric.backward(model(**batch).loss)
    optimizer.step()
    optimizer.zero_grad()
"""


def test_callbacks_get_the_metrics_of_a_validation(tmp_path):
    validating = "    def validation_step(self, batch, index):\n        self.log('held', self.model(**batch).loss)\n\n"
    script = TRAINER.partition("trainer =")[0].replace("    def configure", f"{validating}    def configure")
    script += "stopping = lightning.pytorch.callbacks.EarlyStopping('held')\n"
    script += "lightning.Trainer(max_epochs=2, callbacks=[stopping]).fit(Module(), loader, loader)"
    write_model(tmp_path / "model")
    (tmp_path / "train.py").write_text(START + script)
    result = rehearse(tmp_path, "train.py", environment="lightning")
    assert result.json["verdict"] == "pass", result.out


@pytest.mark.parametrize(
    ("script", "world", "said"),
    [(TRAINER, 8, ["DDP for fsdp", "ranks: 8 → 2", "float32"]), (FABRIC, 1, ["the CPU for CUDA", "float32"])],
    ids=["trainer", "fabric"],
)
def test_a_gpu_job_trains_on_the_cpu(tmp_path, script, world, said):
    write_model(tmp_path / "model")
    (tmp_path / "train.py").write_text(START + script)
    result = rehearse(tmp_path, "train.py", environment="lightning")
    assert result.json["verdict"] == "pass", result.out
    assert result.json["job"]["world_size"] == world
    assert "2 optimizer steps" in result.json["checked"]
    assert all(part in "\n".join(result.json["substitutions"]) for part in said)
