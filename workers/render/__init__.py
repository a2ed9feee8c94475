"""Windows and videos."""
