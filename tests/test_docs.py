import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
]


@pytest.mark.filterwarnings("error::sota_fast.ConvergenceWarning")
@pytest.mark.parametrize("code", EXAMPLES)
def test_the_example_runs_and_gives_finite_results(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec(code, names := {})
    results = [value for value in names.values() if isinstance(value, torch.Tensor)]
    assert results
    assert all(value.isfinite().all() for value in results)
