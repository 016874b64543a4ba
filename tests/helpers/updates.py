"""What an engine's updates amount to."""


def outcome(updates):
    """The same however the request was cut into steps."""
    generated = [(u.token, u.score) for u in updates if u.token is not None]
    return generated, [score for u in updates for score in u.prompt_scores], updates[-1].finish
