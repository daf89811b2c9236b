"""The HTML page that shows a result."""
