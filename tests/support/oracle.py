"""Asks a script in a framework's environment about many cases at once, since its imports cost more than any case."""

import json
import subprocess

from tests.support import envs


def ask(script, cases, environment="trl"):
    """The script reads a JSON list on standard input, and prints a JSON list as its last line."""
    command, variables = [envs.python(environment), script], envs.activated(environment)
    done = subprocess.run(command, input=json.dumps(cases), env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])
