"""SOTA: the MM driver, its presets, and the fitted model."""
