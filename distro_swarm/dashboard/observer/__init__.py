"""What the page knows, built from the core's views and from nodes' statuses."""
