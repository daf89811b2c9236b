"""From images or features to a table of labels. `classes`, `job`, `models` and `table` load without torch."""
