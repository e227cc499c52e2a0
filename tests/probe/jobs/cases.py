"""Runs a job's cases in one process, because importing the frameworks is the slow part."""

import json


def run(namespace):
    outcomes = {}
    for name, case in list(namespace.items()):
        if name.startswith(("bad_", "fine_")):
            try:
                case()
                outcomes[name] = None
            except Exception as error:
                outcomes[name] = {"cause": getattr(error, "cause", repr(error)), **getattr(error, "facts", {})}
    print("RESULT", json.dumps(outcomes))
