from tests.train.conftest import one_seeded_thread

__all__ = ["one_seeded_thread"]
