import pytest

from tests.support.cli import check
from tests.support.models import write_jsonl, write_model

TRL = "trl sft --model_name_or_path ./model --dataset_name ./data --output_dir out"


@pytest.mark.parametrize(
    ("command", "config"),
    [
        (f"{TRL} --deepspeed=ds.json", "ds.json"),
        ("llamafactory-cli train a.yaml", "a.yaml"),
        (f"accelerate launch --config_file z.yaml -m {TRL.replace('trl sft', 'trl.scripts.sft')}", "z.yaml"),
    ],
)
@pytest.mark.parametrize("before", ["", "cat > {} <<EOF\n...\nEOF", "python make_config.py"])
def test_a_config_is_missing_unless_the_script_may_write_it(tmp_path, command, config, before):
    write_model(tmp_path / "model")
    write_jsonl(tmp_path / "data" / "train.jsonl", [{"text": "Hello there."}])
    result = check("-", stdin=f"{before.format(config)}\n{command}\n", cwd=tmp_path)
    assert result.causes == ([] if before else ["config-invalid"])
