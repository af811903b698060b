"""What nodes say and store: manifest, records, messages, signatures, limits and format versions."""
