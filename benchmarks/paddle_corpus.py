"""Trains each corpus program through Paddle's executor, and compares it with the reference."""

import sys
from pathlib import Path

from common import need_shared

from pir_opt import api

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))


def main():
    need_shared()
    from corpus import all_cases

    for case in (case for case in all_cases() if case.has("expected.npz")):
        step = case.load() if case.has("train.pir") else api.transform(case.load("forward.pir"), *case.training())
        try:
            case.assert_matches(api.transform(step, *case.merging()), backend="paddle")
        except api.PirError as error:
            if not error.message.startswith(("Paddle's CPU build", "Paddle has no")):
                raise
            print(f"{case.name:<24}refused: {error.message}", flush=True)
        else:
            print(f"{case.name:<24}matches", flush=True)


if __name__ == "__main__":
    main()
