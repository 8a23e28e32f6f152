"""Every built-in op is checked by a round trip under `filecheck/dialects`."""

import re
from pathlib import Path

from pir_opt.dialects.opdef.catalog import known_definitions

FOLDER = Path(__file__).parents[1] / "filecheck" / "dialects"
BUILT_IN = ("dist.", "pd_op.", "pir.")
ROUND_TRIP = re.compile(r"^// RUN: ROUNDTRIP$", re.MULTILINE)
CHECKED_OP = re.compile(r"^\s*// CHECK(?:-NEXT|-DAG)?:.*?(\w+\.\w+)\(", re.MULTILINE)


def test_every_op_has_a_round_trip():
    texts = [path.read_text() for path in FOLDER.rglob("*.mlir")]
    checked = {name for text in texts if ROUND_TRIP.search(text) for name in CHECKED_OP.findall(text)}
    names = {definition.name for definition in known_definitions() if definition.name.startswith(BUILT_IN)}
    missing = sorted(names - checked)
    assert names
    assert not missing, f"no ROUNDTRIP file under {FOLDER} has a CHECK line for {', '.join(missing)}"
