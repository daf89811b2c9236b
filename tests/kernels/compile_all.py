"""Compile every Triton kernel configuration for one GPU, without one: python -m tests.kernels.compile_all 90

The launchers run on CPU tensors, and each launch is turned into a compilation with the launch's own specialisation.
Prints one JSON line a configuration.
"""

import contextlib
import io
import itertools
import json
import os
import re
import sys

import torch
import triton
from sota_fast.kernels import assignment, gaussian, sinkhorn, tiles
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from sota_fast.backends import load
from sota_fast.backends.block import Bonuses, Layout, Scoring
from sota_fast.solver.rows import Rows
from tests.support import make_problem

POINTERS = {
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.int16: "*i16",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


def specialise(kernel, arguments):
    """What Triton's launcher derives from the arguments: types, constants, and what is divisible by 16."""
    signature, constants, hints = {}, {}, {}
    for parameter, value in zip(kernel.params, arguments, strict=True):
        free = not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or (free and type(value) is int and value == 1):
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, float):
            signature[parameter.name] = "fp32"
        else:
            is_tensor = isinstance(value, torch.Tensor)
            signature[parameter.name] = POINTERS[value.dtype] if is_tensor else "i32"
            if free and (value.data_ptr() if is_tensor else value) % 16 == 0:
                hints[parameter.num,] = [["tt.divisibility", 16]]
    return signature, constants, hints


def compile_launches(capability):
    seen = set()

    def run(kernel, *arguments, grid, warmup, **options):
        signature, constants, hints = specialise(kernel, arguments)
        key = repr((kernel.__name__, signature, constants, options))
        if key in seen:
            return
        seen.add(key)
        with contextlib.redirect_stdout(io.StringIO()) as log:
            target = GPUTarget("cuda", capability, 32)
            compiled = triton.compile(ASTSource(kernel, signature, constants, hints), target=target, options=options)
        spills = re.findall(r"(\d+) bytes spill", log.getvalue())
        record = {
            "kernel": kernel.__name__,
            "constants": constants,
            "types": sorted({kind for kind in signature.values() if "*fp" in kind}),
            "shared": compiled.metadata.shared,
            "registers": int(re.search(r"Used (\d+) registers", log.getvalue())[1]),
            "spilled": sum(map(int, spills)) if spills else None,
            "tensor_cores": "mma." in compiled.asm["ptx"],
            "wide_loads": bool(re.search(r"ld\.global\S*\.v4\.b32|cp\.async\S* .*0x10", compiled.asm["ptx"])),
        }
        print(json.dumps(record), flush=True)

    triton.JITFunction.run = run


def launch_solver_steps():
    for columns in sorted(
        {tile.columns for tile in tiles.WHOLE_ROWS[torch.float32] + tiles.E_STEP[torch.float16]} | {8192}
    ):
        problem = make_problem(35, columns - 3, (100,), ())
        for precise, keep_visual in (False, False), (False, True), (True, False), (True, True):
            layout = Layout((100,), columns - 3, torch.device("cpu"), torch.float32, precise, keep_visual)
            block = load("triton").block_type(problem.features, problem.logits, slice(0, 35), layout)
            ones = torch.ones(1, columns - 3)
            for factors, penalties, bonuses in itertools.product(
                (None, ones), (None, ones), (None, Bonuses(torch.ones(35, 9).int(), torch.ones(35, 9)))
            ):
                block.score(Scoring(torch.ones(1, columns - 3, 128), ones, torch.ones(2), factors, penalties), bonuses)
            block.statistics(Rows([block]).balance(torch.ones(columns - 3), 1, 0.1))


def launch_transport_steps():
    for dtype, table in tiles.WHOLE_ROWS.items():
        for columns in (*(tile.columns - 3 for tile in table), 8000):
            ones = torch.ones(2, 35, columns, dtype=dtype)
            sinkhorn.weighted_sweep(ones, ones[:, 0], ones[..., 0], 0.0)
        for size in assignment.SIZES:
            assignment.assign(torch.ones(size - 3, size - 3, dtype=dtype))
    for tile in tiles.LOG_DENSITIES:
        x, vector = torch.ones(2, tile.columns - 3, 64), torch.ones(2, 64)
        gaussian.log_densities(x, vector, vector, x, torch.ones(2))


if __name__ == "__main__":
    os.environ.update(TRITON_DUMP_PTXAS_LOG="1", TRITON_ALWAYS_COMPILE="1")  # a cached kernel has no log
    compile_launches(int(sys.argv[1]))
    launch_solver_steps()
    launch_transport_steps()
