"""From a folder and class names to a table of labels. Only `pipeline` loads torch."""
