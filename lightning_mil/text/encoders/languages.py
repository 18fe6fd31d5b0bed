"""Whether texts are in another language than English, and in which script."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

ENGLISH = frozenset(
    """the and of to it that you i for with my this have not are be but we they she at what your
    just like from can or if about would there been were his out up how get when""".split()  # noqa: SIM905
)
# Common words of languages in Latin script that English does not have.
OTHERS = frozenset(
    """und der das ist ich nicht ein eine mit zu auf den sie auch sich wir het een van ik niet dat
    op voor zijn maar que de la el los las y en una por para con es se muy pero del lo mi le les des
    et est je une pas du dans pour nous avec il di che non della sono ma un um uma com em da eu meu
    och att det som jag inte og ikke jeg er ja ei että nie jest na się że jsem ve bir bu için çok
    yang dan ini itu tidak saya ang ng mga sa și nu este az hogy egy và của là không""".split()  # noqa: SIM905
)
LARGEST_SHARE = 0.25


def are_foreign(texts: Sequence[str]) -> bool:
    return sum(_is_foreign(text[:300].lower()) for text in texts) > LARGEST_SHARE * len(texts)


def _is_foreign(text: str) -> bool:
    if not text.isascii():
        letters = [unicodedata.name(sign, "") for sign in text if sign.isalpha()]
        if 2 * sum("LATIN" not in name for name in letters) > len(letters):
            return True
    words = re.findall(r"[^\W\d_]+", text)
    n_others = sum(word in OTHERS or not word.isascii() for word in words)
    return n_others > sum(word in ENGLISH for word in words) and 10 * n_others >= len(words)


def script_of(text: str) -> str | None:
    """The script of most of a text's letters."""
    if text.isascii():
        return "Latin" if any(map(str.isalpha, text)) else None
    names = Counter(unicodedata.name(c, "").partition(" ")[0] for c in text if c.isalpha())
    return names.most_common(1)[0][0].title() if names else None
