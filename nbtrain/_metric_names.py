"""What a metric's name says about it. The rules go by whole words, in any style of writing."""

import re

_WORD = re.compile(r"[fr]\d\b|[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_LOSS = re.compile(r"(?![fg]loss)\w*loss(es)?")  # also as in logloss
_LOWER = re.compile(r"err(ors?)?|perplexity|nll|ppl|r?mse|mae|[wc]er|fid|bp[bcd]")
_HIGHER = re.compile(
    r"acc|\w*accuracy|(score|reward|return)s?|precision|recall|f1|auc|bleu|m?iou|map|psnr|r2"
)


def is_loss(key: str) -> bool:
    """Whether a metric is a loss, so that a run has diverged once it is not finite.

    >>> [is_loss(key) for key in ("loss/d", "G_Loss", "valLoss", "logloss", "glossary")]
    [True, True, True, True, False]
    """
    return any(map(_LOSS.fullmatch, _words(key)))


def lower_is_better(key: str) -> bool | None:
    """A first guess, by the part of the name after its last slash."""
    words = _words(name := key.rpartition("/")[2])
    if is_loss(name) or any(map(_LOWER.fullmatch, words)):
        return True
    return False if any(map(_HIGHER.fullmatch, words)) else None


def _words(key: str) -> list[str]:
    spaced = re.sub(r"[\W_]+", " ", key)
    return [word.lower() for word in (*spaced.split(), *_WORD.findall(spaced))]
