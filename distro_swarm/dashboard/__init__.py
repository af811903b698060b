"""The web page, and its JSON and Prometheus endpoints. It reads stats records only."""
