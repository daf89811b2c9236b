"""Other libraries' signatures over ours, so that changing one import is the whole migration."""

from sota_fast.dropin import ot
from sota_fast.dropin.prompt_ot import miniBatchOT
from sota_fast.dropin.sota import OptimalTrans, evalute_test

__all__ = ["OptimalTrans", "evalute_test", "miniBatchOT", "ot"]
