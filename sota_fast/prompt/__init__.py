"""Prompt-OT: tuning CLIP's prompts. `recipe`, `files`, `experiment` and `results` load without torch."""
