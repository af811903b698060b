"""Models, data and the local training loop. Nothing here touches the network."""
