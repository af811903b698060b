"""Training one range of a model's layers, with other peers training the rest."""
