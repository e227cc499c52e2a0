import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dryfit.redact import homes, secrets

SECRET = "s3cr3tValue0123456789"


@pytest.mark.parametrize(
    "form",
    [
        "HF_TOKEN={} trl sft",
        "export WANDB_API_KEY='{}'",
        "MY_SERVICE_TOKEN={}",
        "swift sft --hub_token {} --model m",
        "--token={}",
        "--db-password {}",
        "hf_hub_token: {}",
        '{{"ms_hub_token": "{}"}}',
        'from_pretrained("m", token="{}")',
        "https://me:{}@example.com/x",
        "https://example.com/x?sig={}&a=1",
        "Authorization: Bearer {}",
        "wandb login {}",
        "the log says hf_{} here",
    ],
)
def test_secrets_are_masked(form):
    assert secrets(form.format(SECRET)) in (
        form.format("***"),
        form.format("***").replace("'***'", "***").replace('"***"', "***"),
        "the log says *** here",
    )


@pytest.mark.parametrize(
    "text",
    [
        "--eos_token '<|im_end|>' --pad_token <pad> --max_new_tokens 512",
        "EOS_TOKEN=</s> TOKENIZERS_PARALLELISM=false",
        "HF_TOKEN=$HF_TOKEN",
        "--use_auth_token true",
        "the token: 50277 is past the table",
        "https://example.com:8080/a@b",
    ],
)
def test_the_rest_stays(text):
    assert secrets(text) == text


def test_home_folders():
    text = r'File "/home/li/a.py", /Users/li/b, /mnt/disk/home/li/c, /root/d, C:\Users\li\e, /rootfs/f'
    assert homes(text) == r'File "~/a.py", ~/b, ~/c, ~/d, ~\e, /rootfs/f'


@settings(derandomize=True, deadline=None)
@given(st.text(), st.text())
def test_a_token_is_masked_whatever_is_around_it(before, after):
    assert SECRET not in secrets(f"{before} hf_{SECRET} {after}")
