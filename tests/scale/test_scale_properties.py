import re

import pytest
import torch

import sota_fast as sf
from sota_fast.backends import load
from sota_fast.backends.block import Layout
from sota_fast.matrices import ShardedMatrix
from sota_fast.solver.memory import Demand, plan_memory

hypothesis = pytest.importorskip("hypothesis")
given, settings, st = hypothesis.given, hypothesis.settings, hypothesis.strategies


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.integers(0, 10**7), st.integers(1, 30_000), st.floats(6, 11), st.booleans())
def test_what_a_plan_keeps_is_within_the_limit(rows, classes, digits, adaptive):
    layout = Layout((512, 1024), classes, torch.device("cpu"), torch.float32, False, False)
    try:
        plan = plan_memory(Demand(layout, load("cpu").block_type, 1, rows, rows + 1, 0.01, adaptive, False), 10**digits)
    except sf.InputError as error:
        need, unit = re.search(r"at least ([\d.]+) (.)B", str(error)).groups()
        assert float(need) * {"M": 1e6, "G": 1e9}[unit] > 10**digits
        return
    kept = max(plan.with_inputs, 0) * (2 * 1536 + 4 * classes) + min(plan.with_scores, rows) * 4 * classes
    if plan.compaction:
        entries, share = plan.compaction
        assert 64 <= entries < classes / 2
        assert 0 < share < 1
        kept += rows * (share * 4 * classes + (1 - share) * 8 * entries)
    assert kept + 6 * 2 * classes * 1024 * 4 < 10**digits


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 11), max_size=20), st.integers(0, 20), st.integers(0, 20))
def test_a_sharded_matrix_gives_the_rows_that_it_names(rows, start, stop):
    whole, rows = torch.arange(24.0).view(12, 2), torch.tensor(rows, dtype=torch.int64)
    matrix = ShardedMatrix(whole.split(5), torch.stack([rows // 5, rows % 5], 1).int())
    assert torch.equal(matrix[start:stop], whole[rows][start:stop])
