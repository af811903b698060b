"""Fetching things by their hash, and answering others who do."""
