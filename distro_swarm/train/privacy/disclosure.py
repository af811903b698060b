"""What a peer with private data gives away, in words."""


def what_leaves(*, invite_only: bool, has_held_out: bool) -> str:
    """Without differential privacy."""
    who = "Everyone whom the host invites" if invite_only else "Anyone who has the run's address"
    own = (
        ""
        if has_held_out
        else ", and its loss on a held-out tenth of that data, which `distro-peer status` shows"
    )
    return (
        f"A peer's files stay on its machine, but these leave it: its updates, from which words and even "
        f"passages of its data may be recovered, their losses and token counts{own}. {who} can join and "
        "see all that, and the model. A peer that joins with --epsilon gets differential privacy."
    )
