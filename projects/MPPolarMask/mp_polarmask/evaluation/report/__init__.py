"""The error analysis report: its metrics, visualizations and HTML page."""
