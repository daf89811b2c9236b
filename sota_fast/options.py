"""Names that users choose from. The command reads them before torch is loaded."""

PRESET_NAMES = ("adaptive", "released", "paper")
DEFAULT_PRESET = "adaptive"
BACKEND_NAMES = ("auto", "reference", "cpu", "triton")
