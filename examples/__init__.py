"""Makes this folder win over the `examples` package that py-libp2p installs."""
