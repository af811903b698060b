"""How stage peers pass micro-batches along, and which stage each of them holds."""
