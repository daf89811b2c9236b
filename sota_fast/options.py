"""Names that users choose from. The command reads them before torch is loaded."""

PRESET_NAMES = ("released", "paper")
DEFAULT_PRESET = "released"
BACKEND_NAMES = ("auto", "reference", "cpu", "triton")
