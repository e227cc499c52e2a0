"""Commands that only print help, wait for their input, may fail, or are started by another program."""

import shutil

import pytest

from dryfit.core.report import Skipped
from dryfit.readers import shell
from dryfit.readers.shell.generated_files import earlier_writer
from tests.support.shell import BASH, bash_calls, job, read, words

JOB = "trl sft --model_name_or_path ckpt"


def unexamined(script):
    skips = [*script.outcomes, *(shell.unread(each) for each in script.commands if each.program.text != "trl")]
    return [skip.check for skip in skips if isinstance(skip, Skipped) and skip.part == "job"]


@pytest.mark.parametrize(
    "line", ["trl sft --help >/dev/null", "trl --version", "python train.py -h", "torchrun --version", "swift sft -h"]
)
def test_asking_for_help_is_no_job(line):
    assert words(job(f"{line}\n{JOB}")) == JOB.split()
    assert not unexamined(read(line))


def test_an_option_named_version_leaves_it_a_job():
    assert words(job("python train.py --version v1")) == ["train.py", "--version", "v1"]


@pytest.mark.parametrize(
    ("text", "waits"),
    [
        (f"while [ ! -d ckpt ]; do sleep 5; done\n{JOB}", True),
        (f"until test -f ckpt/done; do :; done\n{JOB}", True),
        (f"while pgrep -f other; do sleep 5; done\n{JOB}", True),
        (f"for i in 1 2 3; do [ -d ckpt ] && break; sleep 5; done\n{JOB}", True),
        (f"while true; do if [ -d ckpt ]; then {JOB}; break; fi; sleep 9; done", True),
        (f"until {JOB}; do cp -r model ckpt; done", True),
        (f"while ! {JOB}; do sleep 5; done", True),
        (f"sleep 3h\n{JOB}", True),
        (f"sleep 600\n{JOB}", True),
        (f"tail --pid=12 -f /dev/null\n{JOB}", True),
        (f"sleep 5\n{JOB}", False),
        (f"{JOB}\nsleep 3h", False),
        (f"while true; do {JOB}; sleep 5; done", False),
    ],
)
def test_files_may_appear_while_a_script_waits(text, waits):
    assert bool(earlier_writer(job(text))) == waits


@pytest.mark.parametrize(
    ("text", "may_fail"),
    [
        ("if ! A; then B; fi", True),
        ("if A; then echo done; else B; fi", True),
        ("A\nif [ $? -ne 0 ]; then B; fi", True),
        ("until A; do echo again; done", True),
        ("if A; then B; fi", False),
        ("if ! A; then exit 1; fi; B", False),
        ("A\nif [ $? -eq 0 ]; then B; fi", False),
    ],
)
def test_a_job_with_a_fallback_may_fail(text, may_fail):
    first = read(text.replace("A", "python a.py").replace("B", "python b.py")).commands[0]
    assert bool(first.doubts) == may_fail


@pytest.mark.parametrize(
    "line",
    [
        f"tmux new -d -s x '{JOB}'",
        "tmux send-keys 'bash go.sh' Enter",
        f"echo 1 2 | xargs -n1 -I{{}} {JOB} --seed {{}}",
        f"find . -name data -exec {JOB} --dataset_name {{}} \\;",
        f"trap '{JOB}' EXIT",
        f"again() {{ {JOB}; }}; trap again ERR",
        f"python - <<P\nimport os; os.system('{JOB}')\nP",
        "python -c 'import subprocess, sys; subprocess.run(sys.argv[1:])'",
        f"command {JOB}",
        f"some-profiler {JOB}",
        "python stage2.py",
    ],
)
def test_a_job_that_another_program_starts_is_not_passed(line, tmp_path):
    (tmp_path / "stage2.py").write_text(f"import os\nos.system('{JOB}')\n")
    assert unexamined(read(line, tmp_path))


@pytest.mark.parametrize(
    "line",
    [
        "pgrep -f 'python train.py' | xargs kill",
        "pkill -f 'python train.py --lr 1'",
        "find . -name '*.sh' -exec chmod +x {} +",
        "trap 'kill 0; rm -f lock' EXIT",
        "command -v torchrun deepspeed",
        "pip install trl deepspeed --upgrade",
        "PORT=$(python free_port.py); IP=$(./address.sh); N=$(python -c 'print(2)')",
        """python -c 'import os; os.system("nvidia-smi")'""",
    ],
)
def test_utilities_start_no_job(line):
    script = read(line)
    assert not unexamined(script)
    assert not any(map(shell.is_job, script.commands))


@pytest.mark.parametrize("form", ["R=$({})", "echo `{} | tail -1`", "cat <({})", "grep loss < <({})"])
def test_a_job_in_a_substitution_is_read(form):
    assert words(job(form.format(JOB))) == JOB.split()


GETOPTS = """m=base; v=0
while getopts "LETTERS" o; do case $o in m) m=$OPTARG;; v) v=$((v+1));; :) m=none;; *) v=9;; esac; done
shift $((OPTIND-1))"""
SHIFTS = """m=base; v=0
while [[ $# -gt 0 ]]; do
  case "$1" in
    -m|--model) m="$2"; shift 2;;
    --model=*) m="${1#*=}"; shift;;
    -v) v=1; shift;;
    *) break;;
  esac
done"""
LOOPS = [
    GETOPTS.replace("LETTERS", "m:v"),
    GETOPTS.replace("LETTERS", ":m:v"),
    SHIFTS,
    SHIFTS.replace("[[ $# -gt 0 ]]", '(( "$#" ))'),
    SHIFTS.replace("[[ $# -gt 0 ]]", '[ -n "$1" ]'),
]


GETOPT = """m=base; v=0
OPTS=$(getopt -o m:v --long model:,verbose -n job -- "$@")
eval set -- "$OPTS"
while true; do case "$1" in -m|--model) m=$2; shift 2;; -v|--verbose) v=1; shift;; --) shift; break;; esac; done"""


@pytest.mark.skipif(not (BASH and shutil.which("getopt")), reason="needs bash and getopt")
@pytest.mark.parametrize("given", ["", "rest -vm 'a b'", "--mod=x --verbose -- -y", "--model '' -mbig"])
def test_getopt_gives_what_the_real_one_gives(given, tmp_path):
    text = f'set -- {given}\n{GETOPT}\nshow "$m" "$v" "$@"\n'
    (expected,), _ = bash_calls(text, tmp_path)
    assert words(read(text).commands[-1])[1:] == expected


@pytest.mark.skipif(not BASH, reason="needs bash")
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("given", ["", "-m big", "-v -m 'a b' rest", "-vvmbig -- -x", "--model=x -v", "-x -m y"])
def test_option_loops_give_what_bash_gives(loop, given, tmp_path):
    text = f'set -- {given}\n{loop}\nshow "$m" "$v" "$@"\n'
    (expected,), _ = bash_calls(text, tmp_path)
    assert words(read(text).commands[-1])[1:] == expected
